// What an endpoint costs until it is used.
#include "harness.h"

#include <dirent.h>

enum { ENDPOINTS = 100000, RANKS_PER_HOST = 16, MOST_BYTES = 256, WORKER_ID = 10 };

static long resident_bytes(void) {
    FILE *file = fopen("/proc/self/smaps_rollup", "r");
    char line[256];
    long kibibytes = -1;
    CHECK(file);
    while (fgets(line, sizeof line, file)) sscanf(line, "Anonymous: %ld", &kibibytes);
    CHECK(fclose(file) == 0 && kibibytes > 0);
    return kibibytes << 10;
}

static int open_descriptors(void) {
    DIR *all = opendir("/proc/self/fd");
    int count = 0;
    CHECK(all);
    while (readdir(all)) count++;
    CHECK(closedir(all) == 0);
    return count;
}

// Turns an address into that of a made-up rank, which is never dialled: another worker's id, and another host's name.
static void make_up(unsigned char *address, size_t length, int rank) {
    char name[256] = "";
    CHECK(gethostname(name, sizeof name - 1) == 0);
    unsigned char *host = memmem(address, length, name, strlen(name));
    CHECK(host);
    for (int digit = 0; digit < 3; digit++) address[WORKER_ID + digit] ^= (rank + 1) >> 7 * digit & 0x7f;
    host[0] = '!' + rank / RANKS_PER_HOST % 90;
    if (name[1]) host[1] = '!' + rank / RANKS_PER_HOST / 90;
    uint32_t crc = ~0u;
    for (size_t at = 0; at < length - sizeof crc; at++) {
        crc ^= address[at];
        for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1 ? 0xedb88320 : 0);
    }
    crc = ~crc;
    memcpy(address + length - sizeof crc, &crc, sizeof crc);
}

OWN_CASE(an_unused_endpoint_costs_at_most_256_bytes_and_no_descriptor) {
    open_peer(&a), open_peer(&b);
    ucp_worker_attr_t real = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
    OK(ucp_worker_query(b.worker, &real));
    long bytes = resident_bytes(), descriptors = open_descriptors();
    for (int rank = 0; rank < ENDPOINTS; rank++) {
        unsigned char address[4096];
        make_up(memcpy(address, real.address, real.address_length), real.address_length, rank);
        connect_to(&a, (void *)address);
    }
    progress();
    long each = (resident_bytes() - bytes) / ENDPOINTS;
    printf("%ld bytes each\n", each);
    CHECK(each <= MOST_BYTES && open_descriptors() == descriptors);
    connect_to(&a, real.address);
    exchange(&a, &b, 8);
    CHECK((resident_bytes() - bytes) / ENDPOINTS <= MOST_BYTES);
}
