// A library that uses UCS as UCC does. It checks, as it is loaded, that UCS's private parts work, and on UCS's own data.
#include "../check.h"
#include <string.h>
#include <ucs/config/global_opts.h>
#include <ucs/config/parser.h>

void *table_parser = ucs_config_sscanf_table;

__attribute__((constructor)) static void check(void) {
    size_t size;
    CHECK(ucs_config_sscanf_memunits("3K", &size, NULL) && size == 3072);
    // The test sets UCX_LOG_BUFFER, which only a real UCS reads.
    char value[16];
    CHECK(ucs_global_opts_get_value("LOG_BUFFER", value, sizeof value) == UCS_OK && strcmp(value, "3K") == 0);
}
