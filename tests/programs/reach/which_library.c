// Prints the file that serves ucs_status_string: for the program itself if it is built with -DLINKED, and for each
// library that an argument names. With -DAPART, each of those is opened in a namespace of its own.
#define _GNU_SOURCE
#include "../check.h"
#include <dlfcn.h>

extern const char *ucs_status_string(int status);

static void print_file_of(void *function) {
    Dl_info info;
    CHECK(function && dladdr(function, &info));
    puts(info.dli_fname);
}

int main(int argc, char **argv) {
#ifdef LINKED
    print_file_of(ucs_status_string);
#endif
    for (int i = 1; i < argc; i++) {
#ifdef APART
        void *library = dlmopen(LM_ID_NEWLM, argv[i], RTLD_NOW);
#else
        void *library = dlopen(argv[i], RTLD_NOW);
#endif
        if (!library) fprintf(stderr, "%s\n", dlerror());
        CHECK(library);
        print_file_of(dlsym(library, "ucs_status_string"));
    }
}
