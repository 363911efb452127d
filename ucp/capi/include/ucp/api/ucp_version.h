/* The version of UCP's interface. Mercury's build reads it from this file's text, so the two numbers are repeated. */
#include <ucp/api/ucp.h>

#define UCP_API_MAJOR 1
#define UCP_API_MINOR 22
