// Settings with which programs start on UCX.
#include "harness.h"

CASE(a_connection_managers_setting_is_accepted) {
    ucp_config_t *config;
    OK(ucp_config_read(NULL, NULL, &config));
    OK(ucp_config_modify(config, "CM_REUSEADDR", "y"));
    ucp_config_release(config);
}

OWN_CASE(empty_values_and_ucxs_own_words_are_accepted) {
    char *variables[] = {"UCX_NET_DEVICES=", "UCX_LOG_LEVEL=",        "UCX_TLS=^gga,^dc",
                         "UCX_CMA_BW=auto",  "UCX_IB_TX_MAX_BUFS=-1", "UCX_RC_FC_WND_SIZE=10000"};
    for (size_t i = 0; i < COUNT(variables); i++) putenv(variables[i]);
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    ucp_context_h context;
    OK(ucp_init(&params, NULL, &context));
    ucp_cleanup(context);
}

static bool prints(const ucp_config_t *config, const char *line) {
    return strstr(PRINTED(ucp_config_print(config, stream, NULL, UCS_CONFIG_PRINT_CONFIG)), line);
}

CASE(a_setting_with_no_effect_in_rucx_is_set_checked_and_printed) {
    ucp_config_t *config;
    putenv("UCX_SEG_SIZE=2M");
    OK(ucp_config_read(NULL, NULL, &config));
    CHECK(prints(config, "\nUCX_SEG_SIZE=2M\n"));
    OK(ucp_config_modify(config, "SEG_SIZE", "3M"));
    CHECK(prints(config, "\nUCX_SEG_SIZE=3M\n") && !prints(config, "\nUCX_SEG_SIZE=2M\n"));
    EXPECT(ucp_config_modify(config, "SEG_SIZE", "large"), UCS_ERR_INVALID_PARAM);
    EXPECT(ucp_config_modify(config, "MEMTYPE_COPY_ENABLE", "maybe"), UCS_ERR_INVALID_PARAM);
    ucp_config_release(config);
}
