/* Programs include this part by name. The header below has all of it. */
#include <ucp/api/ucp.h>
