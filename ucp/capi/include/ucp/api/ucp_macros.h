/* The macros and inline functions of UCP. <ucp/api/ucp.h> ends by including this. */
#ifndef RUCX_UCP_MACROS_H
#define RUCX_UCP_MACROS_H

#ifdef __cplusplus
#define BEGIN_C_DECLS extern "C" {
#define END_C_DECLS }
#else
#define BEGIN_C_DECLS
#define END_C_DECLS
#endif

#define UCS_BIT(index) (1ul << (index))
#define UCS_MASK(bits) ((bits) < 64 ? UCS_BIT((bits) & 63) - 1 : ~0ul)
#define UCS_V_UNUSED __attribute__((unused))
#define UCS_STATIC_ASSERT(condition) ((void)sizeof(char[(condition) ? 1 : -1]))
#define ucs_likely(condition) __builtin_expect((condition), 1)
#define ucs_unlikely(condition) __builtin_expect((condition), 0)
#define ucs_offsetof(type, member) offsetof(type, member)
#define ucs_container_of(pointer, type, member) ((type *)((char *)(pointer) - offsetof(type, member)))
#define ucs_static_array_size(array) (sizeof(array) / sizeof((array)[0]))
#define UCS_PTR_BYTE_OFFSET(pointer, bytes) ((void *)((uintptr_t)(pointer) + (uintptr_t)(bytes)))
#define UCS_PTR_BYTE_DIFF(from, to) ((ptrdiff_t)((uintptr_t)(to) - (uintptr_t)(from)))

#define UCP_VERSION_MAJOR_SHIFT 24
#define UCP_VERSION_MINOR_SHIFT 16
#define UCP_VERSION(major, minor) ((major) << UCP_VERSION_MAJOR_SHIFT | (minor) << UCP_VERSION_MINOR_SHIFT)
#define UCP_API_VERSION UCP_VERSION(UCP_API_MAJOR, UCP_API_MINOR)

/* A ucs_status_ptr_t is NULL, a status in the last addresses, or else a request. */
#define UCS_STATUS_PTR(status) ((void *)(intptr_t)(status))
#define UCS_PTR_RAW_STATUS(pointer) ((ucs_status_t)(intptr_t)(pointer))
#define UCS_PTR_IS_ERR(pointer) ((uintptr_t)(pointer) - (uintptr_t)UCS_ERR_LAST < (uintptr_t)-UCS_ERR_LAST)
#define UCS_PTR_IS_PTR(pointer) ((uintptr_t)(pointer) - (uintptr_t)UCS_ERR_LAST > (uintptr_t)-UCS_ERR_LAST)
#define UCS_PTR_STATUS(pointer) (UCS_PTR_IS_PTR(pointer) ? (ucs_status_t)UCS_INPROGRESS : UCS_PTR_RAW_STATUS(pointer))

#define UCS_STATUS_IS_ERR(status) ((status) < UCS_OK)
#define UCS_IS_LINK_ERROR(status) (UCS_ERR_LAST_LINK_FAILURE <= (status) && (status) <= UCS_ERR_FIRST_LINK_FAILURE)
#define UCS_IS_ENDPOINT_ERROR(status) \
    (UCS_ERR_LAST_ENDPOINT_FAILURE <= (status) && (status) <= UCS_ERR_FIRST_ENDPOINT_FAILURE)

#define UCS_MEMORY_TYPE_UNKNOWN UCS_MEMORY_TYPE_LAST
/* By ucs_memory_type_t, up to UCS_MEMORY_TYPE_ZE_HOST. */
extern const char *ucs_memory_type_names[];
/* By ucs_thread_mode_t. */
extern const char *ucs_thread_mode_names[];

/* A tag and a typedef of one name, which Rust cannot express. */
typedef enum ucp_req_attr_field ucp_req_attr_field;

/* Handles of the calls for GPU code, which rucx does not have. */
typedef struct ucp_device_local_mem_list *ucp_device_local_mem_list_h;
typedef struct ucp_device_remote_mem_list *ucp_device_remote_mem_list_h;

#define UCP_AM_SEND_REPLY UCP_AM_SEND_FLAG_REPLY

/* What a put of lists takes in place of an address and a key. */
#define UCP_REMOTE_ADDR_INVALID UINT64_MAX
#define UCP_RKEY_INVALID NULL

#define ucp_dt_make_contig(element_size) ((ucp_datatype_t)(element_size) << UCP_DATATYPE_SHIFT)
#define ucp_dt_make_iov() ((ucp_datatype_t)UCP_DATATYPE_IOV)
#define ucp_dt_make_sgl() ((ucp_datatype_t)UCP_DATATYPE_SGL)

#define UCS_CPU_SETSIZE 1024
#define UCS_NCPUBITS (8 * sizeof(ucs_cpu_mask_t))
#define UCS_CPUELT(cpu) ((cpu) / UCS_NCPUBITS)
#define UCS_CPUMASK(cpu) ((ucs_cpu_mask_t)1 << (cpu) % UCS_NCPUBITS)
#define UCS_CPU_ZERO(set) ((void)__builtin_memset((set), 0, sizeof(ucs_cpu_set_t)))
#define UCS_CPU_SET(cpu, set) rucx_cpu_mark((cpu), (set), 1)
#define UCS_CPU_CLR(cpu, set) rucx_cpu_mark((cpu), (set), 0)

static inline int ucs_cpu_is_set(int cpu, const ucs_cpu_set_t *set)
{
    size_t index = (size_t)cpu;
    return index < UCS_CPU_SETSIZE && (set->ucs_bits[UCS_CPUELT(index)] & UCS_CPUMASK(index)) != 0;
}

static inline void rucx_cpu_mark(size_t cpu, ucs_cpu_set_t *set, int wanted)
{
    if (cpu < UCS_CPU_SETSIZE && ucs_cpu_is_set((int)cpu, set) != wanted)
        set->ucs_bits[UCS_CPUELT(cpu)] ^= UCS_CPUMASK(cpu);
}

/* Makes a context. A NULL config reads the settings afresh. */
static inline ucs_status_t ucp_init(const ucp_params_t *params, const ucp_config_t *config, ucp_context_h *context_p)
{
    return ucp_init_version(UCP_API_MAJOR, UCP_API_MINOR, params, config, context_p);
}

#endif
