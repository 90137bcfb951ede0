/* driver LIBRARY SYMBOL WORKSPACE_BYTES SIZES FILE...
 * Calls a kernel on the files' contents and writes the last one back. SIZES is a range's, as in "8 197", or empty.
 * Every buffer ends at a page that cannot be touched, so a read past its end crashes. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

static void *fenced(size_t size) {
    size_t page = sysconf(_SC_PAGESIZE), room = (size + page - 1) / page * page;
    char *start = (char *)mmap(0, room + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) + page;
    mprotect(start, room, PROT_READ | PROT_WRITE);
    memset(start, 0xff, room);
    return start + room - size;
}

int main(int count, char **words) {
    void *library = dlopen(words[1], RTLD_NOW), *arguments[8];
    if (!library) return fputs(dlerror(), stderr), 2;
    int (*kernel)(void *const *, void *, const long *) = dlsym(library, words[2]);
    long sizes[3];
    sscanf(words[4], "%ld %ld %ld", sizes, sizes + 1, sizes + 2);
    struct stat file;
    for (int i = 5; i < count; i++) {
        stat(words[i], &file);
        arguments[i - 5] = fenced(file.st_size);
        if (fread(arguments[i - 5], file.st_size, 1, fopen(words[i], "rb")) != 1) return 3;
    }
    int status = kernel(arguments, fenced(atol(words[3])), sizes);
    fwrite(arguments[count - 6], file.st_size, 1, fopen(words[count - 1], "wb"));
    return status;
}
