// Calls into the C library as many times as its argument says.
#include <stdlib.h>

extern int toascii(int);

int main(int argc, char **argv) {
    int sum = 0;
    for (int left = atoi(argv[argc - 1]); left; left--) sum += toascii(left);
    return sum < 0;
}
