// What UCT's queries refuse, and what its data calls do. ../uct_query.c asks the questions that have answers.
#include "harness.h"

#include <sys/wait.h>
#include <uct/api/uct.h>

void uct_iface_mem_free(const void *);

static uct_component_h component(const char *name, uint64_t *flags) {
    uct_component_h *all, found = NULL;
    unsigned count;
    OK(uct_query_components(&all, &count));
    for (unsigned i = 0; i < count; i++) {
        uct_component_attr_t attr = {.field_mask = UCT_COMPONENT_ATTR_FIELD_NAME | UCT_COMPONENT_ATTR_FIELD_FLAGS};
        OK(uct_component_query(all[i], &attr));
        if (strcmp(attr.name, name) == 0) found = all[i], *flags = attr.flags;
    }
    uct_release_component_list(all);
    CHECK(found);
    return found;
}

static ucs_status_t open_domain(const char *component_name, const char *name, const char *prefix, uct_md_h *md) {
    uct_component_h owner = component(component_name, &(uint64_t){0});
    uct_md_config_t *config;
    OK(uct_md_config_read(owner, prefix, NULL, &config));
    ucs_status_t status = uct_md_open(owner, name, config, md);
    uct_config_release(config);
    return status;
}

static ucs_status_t open_interface(uct_md_h md, const char *transport, const char *device, uct_iface_h *iface) {
    uct_iface_params_t params = {
        .field_mask = UCT_IFACE_PARAM_FIELD_OPEN_MODE | UCT_IFACE_PARAM_FIELD_DEVICE,
        .open_mode = UCT_IFACE_OPEN_MODE_DEVICE,
        .mode.device = {transport, device},
    };
    static uct_worker_h worker;
    if (!worker) OK(uct_worker_create(NULL, UCS_THREAD_MODE_SINGLE, &worker));
    return uct_iface_open(md, worker, &params, NULL, iface);
}

OWN_CASE(uct_says_what_kind_each_transport_is) {
    const struct {
        const char *name;
        uct_device_type_t type;
        bool is_mapped;
    } kinds[] = {{"self", UCT_DEVICE_TYPE_SELF}, {"shm", UCT_DEVICE_TYPE_SHM, true}, {"tcp", UCT_DEVICE_TYPE_NET}};
    for (size_t i = 0; i < COUNT(kinds); i++) {
        uint64_t flags;
        component(kinds[i].name, &flags);
        CHECK(flags == (kinds[i].is_mapped ? UCT_COMPONENT_FLAG_RKEY_PTR : 0));
        uct_md_h md;
        uct_tl_resource_desc_t *resources;
        unsigned count;
        OK(open_domain(kinds[i].name, kinds[i].name, NULL, &md));
        OK(uct_md_query_tl_resources(md, &resources, &count));
        CHECK(count > 0 && resources->dev_type == kinds[i].type && resources->sys_device == UCS_SYS_DEVICE_ID_UNKNOWN);
        uct_iface_h iface;
        uct_iface_attr_t attr;
        OK(open_interface(md, resources->tl_name, resources->dev_name, &iface));
        OK(uct_iface_query(iface, &attr));
        CHECK(!(attr.cap.atomic32.fop_flags & UCS_BIT(UCT_ATOMIC_OP_CSWAP)) == !(attr.cap.flags & UCT_IFACE_FLAG_ATOMIC_CPU));
    }
}

OWN_CASE(a_domain_takes_the_settings_that_were_read_for_it) {
    setenv("MINE_UCX_CMA_REG_OVERHEAD", "3us", 1);
    uct_md_h mine, other;
    uct_md_attr_t attr[2];
    OK(open_domain("cma", "cma", "MINE", &mine));
    OK(open_domain("cma", "cma", NULL, &other));
    OK(uct_md_query(mine, &attr[0]));
    OK(uct_md_query(other, &attr[1]));
    CHECK(attr[0].reg_cost.c == 3e-6 && attr[1].reg_cost.c != 3e-6);
}

OWN_CASE(uct_refuses_wrong_names_and_handles) {
    uct_md_h md;
    uct_iface_h iface;
    uct_md_attr_t attr;
    EXPECT(open_domain("shm", "tcp", NULL, &md), UCS_ERR_NO_DEVICE);
    EXPECT(open_domain("shm", NULL, NULL, &md), UCS_ERR_INVALID_PARAM);
    OK(open_domain("shm", "shm", NULL, &md));
    EXPECT(open_interface(md, "tcp", "memory", &iface), UCS_ERR_NO_DEVICE);
    EXPECT(open_interface(md, "shm", "lo", &iface), UCS_ERR_NO_DEVICE);
    EXPECT(open_interface(NULL, "shm", "memory", &iface), UCS_ERR_INVALID_PARAM);
    EXPECT(uct_query_components(NULL, NULL), UCS_ERR_INVALID_PARAM);
    EXPECT(uct_component_query(NULL, NULL), UCS_ERR_INVALID_PARAM);
    EXPECT(uct_md_query(md, NULL), UCS_ERR_INVALID_PARAM);
    EXPECT(uct_iface_query(NULL, NULL), UCS_ERR_INVALID_PARAM);
    int status;
    if (!fork()) {
        EXPECT(uct_md_query(md, &attr), UCS_ERR_INVALID_PARAM);
        uct_md_close(md);
        _Exit(0);
    }
    CHECK(wait(&status) > 0 && status == 0);
}

OWN_CASE(the_data_calls_of_uct_fail_and_the_process_goes_on) {
    uct_md_h md;
    uct_iface_h iface;
    uct_ep_h ep = NULL;
    OK(open_domain("shm", "shm", NULL, &md));
    OK(open_interface(md, "shm", "memory", &iface));
    CHECK(!uct_iface_is_reachable(iface, NULL, NULL));
    EXPECT(uct_ep_create(&(uct_ep_params_t){UCT_EP_PARAM_FIELD_IFACE, iface}, &ep), UCS_ERR_UNSUPPORTED);
    EXPECT(uct_ep_am_short(ep, 0, 0, NULL, 0), UCS_ERR_UNSUPPORTED);
    uct_ep_destroy(ep);
    uct_iface_mem_free(NULL);
    // In either order.
    uct_md_close(md);
    uct_iface_close(iface);
}
