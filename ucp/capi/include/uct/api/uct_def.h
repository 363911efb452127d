/* Programs include this part by name. The header below has all of it. */
#include <uct/api/uct.h>
