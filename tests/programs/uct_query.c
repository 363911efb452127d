// Opens every memory domain and interface through UCT, and prints each answer under the name of its file in the mounted
// tree. Given a file's name, it then keeps all open until that file exists.
#include <string.h>
#include <uct/api/uct.h>
#include <unistd.h>

#include "check.h"

#define OK(call) CHECK((call) == UCS_OK)
#define SHOW(name, format, ...) printf("%s\t%s\t" format "\n", folder, name, __VA_ARGS__)

static char folder[256];

// The tree spells the flags in lower case.
static void show_flag(const char *name, uint64_t bit, uint64_t *flags) {
    if (*flags & bit) printf("%s\tcapability/flag/%s\t1\n", folder, name);
    *flags &= ~bit;
}

// UCX does not install the header of this call.
#if __has_include(<uct/api/v2/uct_v2.h>)
#include <uct/api/v2/uct_v2.h>

static void check_second_version(uct_md_h md, const uct_md_attr_t *first) {
    uct_md_attr_v2_t attr = {.field_mask = UCT_MD_ATTR_FIELD_REG_COST, .max_reg = 77};
    OK(uct_md_query_v2(md, &attr));
    CHECK(attr.reg_cost.c == first->reg_cost.c && attr.reg_cost.m == first->reg_cost.m && attr.max_reg == 77);
    attr.field_mask = ~(uint64_t)0;
    OK(uct_md_query_v2(md, &attr));
    // UCX has more flags here.
    CHECK((attr.flags & 0x7ff) == (first->cap.flags & 0x7ff));
    CHECK(attr.max_alloc == first->cap.max_alloc && attr.max_reg == first->cap.max_reg);
    CHECK(attr.reg_mem_types == first->cap.reg_mem_types && attr.detect_mem_types == first->cap.detect_mem_types);
    CHECK(attr.alloc_mem_types == first->cap.alloc_mem_types && attr.access_mem_types == first->cap.access_mem_types);
    CHECK(strcmp(attr.component_name, first->component_name) == 0 && attr.rkey_packed_size == first->rkey_packed_size);
    CHECK(memcmp(&attr.local_cpus, &first->local_cpus, sizeof attr.local_cpus) == 0 && attr.reg_alignment > 0);
}
#else
#define check_second_version(md, first)
#endif

static void show_domain(uct_md_h md, const char *name) {
    uct_md_attr_t attr;
    OK(uct_md_query(md, &attr));
    check_second_version(md, &attr);
    sprintf(folder, "component/%s/memory_domain/%s", attr.component_name, name);
#define MD_CAP(field) SHOW("capability/" #field, "%lu", attr.cap.field)
    MD_CAP(max_alloc), MD_CAP(max_reg);
    MD_CAP(reg_mem_types), MD_CAP(detect_mem_types), MD_CAP(alloc_mem_types), MD_CAP(access_mem_types);
#define MD_FLAG(name) show_flag(#name, UCT_MD_FLAG_##name, &attr.cap.flags)
    MD_FLAG(ALLOC), MD_FLAG(REG), MD_FLAG(NEED_MEMH), MD_FLAG(NEED_RKEY), MD_FLAG(ADVISE), MD_FLAG(FIXED);
    MD_FLAG(RKEY_PTR), MD_FLAG(SOCKADDR), MD_FLAG(INVALIDATE);
    show_flag("other", ~(uint64_t)0, &attr.cap.flags);
    SHOW("rkey_packed_size", "%zu", attr.rkey_packed_size);
    SHOW("reg_cost", "f(x) = %e + x * %e", attr.reg_cost.c, attr.reg_cost.m);
    printf("%s\tlocal_cpus\t", folder);
    for (int cpu = 0; cpu < sysconf(_SC_NPROCESSORS_CONF); cpu++)
        printf("%s%d", cpu ? "," : "", ucs_cpu_is_set(cpu, &attr.local_cpus));
    puts("");
}

static void show_interface(uct_iface_h iface, const char *transport) {
    uct_iface_attr_t attr;
    OK(uct_iface_query(iface, &attr));
    sprintf(folder, "interface/%s", transport);
    SHOW("transport", "%s", transport);
    SHOW("latency", "%.17g", attr.latency.c);
    SHOW("overhead", "%.17g", attr.overhead);
    SHOW("bandwidth", "%.17g", attr.bandwidth.dedicated + attr.bandwidth.shared);
#define LIMIT(operation, field) \
    if (attr.cap.operation.field) SHOW("capability/" #operation "/" #field, "%zu", attr.cap.operation.field);
#define LIMITS(operation) \
    LIMIT(operation, max_short) LIMIT(operation, max_bcopy) LIMIT(operation, max_zcopy) LIMIT(operation, max_iov)
    LIMITS(am) LIMITS(put) LIMITS(get)
#define FLAG(name) show_flag(#name, UCT_IFACE_FLAG_##name, &attr.cap.flags)
    FLAG(AM_SHORT), FLAG(AM_BCOPY), FLAG(AM_ZCOPY), FLAG(PUT_SHORT), FLAG(PUT_BCOPY), FLAG(PUT_ZCOPY);
    FLAG(GET_SHORT), FLAG(GET_BCOPY), FLAG(GET_ZCOPY), FLAG(ATOMIC_CPU), FLAG(ATOMIC_DEVICE);
    FLAG(ERRHANDLE_PEER_FAILURE), FLAG(CONNECT_TO_EP);
    show_flag("other", ~(uint64_t)0, &attr.cap.flags);
}

// UCX's header compiles these calls into the program, where they reach into the handles.
static void check_idle(uct_worker_h worker, uct_iface_h iface) {
    uct_iface_progress_enable(iface, UCT_PROGRESS_SEND | UCT_PROGRESS_RECV);
    CHECK(uct_worker_progress(worker) == 0 && uct_iface_progress(iface) == 0);
    OK(uct_iface_fence(iface, 0));
    OK(uct_iface_flush(iface, 0, NULL));
    uct_iface_progress_disable(iface, UCT_PROGRESS_SEND | UCT_PROGRESS_RECV);
}

static uct_md_h domains[256];
static uct_iface_h interfaces[256];
static unsigned domain_count, interface_count;

static void open_domain(uct_worker_h worker, uct_component_h component, const char *name) {
    uct_md_config_t *config;
    uct_md_h md;
    OK(uct_md_config_read(component, NULL, NULL, &config));
    OK(uct_md_open(component, name, config, &md));
    uct_config_release(config);
    show_domain(domains[domain_count++] = md, name);

    uct_tl_resource_desc_t *resources;
    unsigned count;
    OK(uct_md_query_tl_resources(md, &resources, &count));
    printf("%s\tdevices\t", folder);
    for (unsigned i = 0; i < count; i++) printf("%s%s", i ? "," : "", resources[i].dev_name);
    puts("");
    if (count > 0) {
        uct_iface_params_t params = {
            .field_mask = UCT_IFACE_PARAM_FIELD_OPEN_MODE | UCT_IFACE_PARAM_FIELD_DEVICE,
            .open_mode = UCT_IFACE_OPEN_MODE_DEVICE,
            .mode.device = {resources->tl_name, resources->dev_name},
        };
        uct_iface_config_t *iface_config;
        uct_iface_h iface;
        OK(uct_md_iface_config_read(md, resources->tl_name, NULL, NULL, &iface_config));
        OK(uct_iface_open(md, worker, &params, iface_config, &iface));
        uct_config_release(iface_config);
        show_interface(interfaces[interface_count++] = iface, resources->tl_name);
        check_idle(worker, iface);
    }
    uct_release_tl_resource_list(resources);
}

int main(int argc, char **argv) {
    uct_worker_h worker;
    ucs_async_context_t *async;
    OK(ucs_async_context_create(UCS_ASYNC_MODE_THREAD_SPINLOCK, &async));
    OK(uct_worker_create(async, UCS_THREAD_MODE_SINGLE, &worker));
    uct_component_h *components;
    unsigned count;
    OK(uct_query_components(&components, &count));
    for (unsigned i = 0; i < count; i++) {
        uct_md_resource_desc_t names[64];
        uct_component_attr_t attr = {.field_mask = UCT_COMPONENT_ATTR_FIELD_NAME | UCT_COMPONENT_ATTR_FIELD_MD_RESOURCE_COUNT};
        OK(uct_component_query(components[i], &attr));
        printf("component\t%s\t%u\n", attr.name, attr.md_resource_count);
        CHECK(attr.md_resource_count <= 64);
        attr.field_mask = UCT_COMPONENT_ATTR_FIELD_MD_RESOURCES;
        attr.md_resources = names;
        OK(uct_component_query(components[i], &attr));
        for (unsigned j = 0; j < attr.md_resource_count; j++) open_domain(worker, components[i], names[j].md_name);
    }
    uct_release_component_list(components);

    puts("done");
    fflush(stdout);
    while (argc > 1 && access(argv[1], F_OK) != 0) usleep(10000);
    while (interface_count) uct_iface_close(interfaces[--interface_count]);
    while (domain_count) uct_md_close(domains[--domain_count]);
    uct_worker_destroy(worker);
    ucs_async_context_destroy(async);
    return 0;
}
