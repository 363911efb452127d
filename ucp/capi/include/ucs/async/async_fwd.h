/* The context for background events that uct_worker_create takes. rucx makes no use of it. */
#ifndef RUCX_UCS_ASYNC_FWD_H
#define RUCX_UCS_ASYNC_FWD_H

#include <ucs/config/types.h>

BEGIN_C_DECLS

typedef struct ucs_async_context ucs_async_context_t;

ucs_status_t ucs_async_context_create(ucs_async_mode_t mode, ucs_async_context_t **async_p);
void ucs_async_context_destroy(ucs_async_context_t *async);

END_C_DECLS

#endif
