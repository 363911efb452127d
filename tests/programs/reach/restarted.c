// Prints the name of the process, and then the value of each variable that an argument names.
#include "../check.h"
#include <sys/prctl.h>

int main(int argc, char **argv) {
    char name[16];
    CHECK(prctl(PR_GET_NAME, name) == 0);
    puts(name);
    for (int i = 1; i < argc; i++) puts(getenv(argv[i]) ? getenv(argv[i]) : "");
}
