// Prints the libucp files that are loaded, so that `compare` can tell which library it has measured.
#pragma once
#include <stdio.h>
#include <string.h>

static void print_libraries(void) {
    char line[4096];
    FILE *maps = fopen("/proc/self/maps", "r");
    while (fgets(line, sizeof line, maps))
        if (strstr(line, "/libucp.so") && strstr(line, " r-xp ")) printf("library %s", strchr(line, '/'));
    fclose(maps);
}
