// Preloaded into every program of a build, this notes each path that the program opens, examines or fails to find.
// A record is one letter, an absolute path and a zero byte; traces.py explains the letters. Records are appended to
// the file that APEX_WHEELS_READS names. Without that variable nothing is noted.
//
// glibc's headers would rename some of these functions, so the few declarations that are needed stand here.
#include <asm/unistd.h>
#include <errno.h>
#include <linux/auxvec.h>
#include <linux/fcntl.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

long syscall(long, ...);
void *dlsym(void *, const char *);
unsigned long getauxval(unsigned long);
int snprintf(char *, size_t, const char *, ...);
#define NEXT_LIBRARY ((void *)-1L)
#define LONGEST_PATH 4096

static char log_path[LONGEST_PATH];

// Writes the folder that a relative path starts from, and returns its length.
static long starting_folder(int folder, char *to) {
    if (folder == AT_FDCWD) return syscall(__NR_getcwd, to, LONGEST_PATH) - 1;
    char link[32];
    snprintf(link, sizeof link, "/proc/self/fd/%d", folder);
    return syscall(__NR_readlinkat, AT_FDCWD, link, to, LONGEST_PATH);
}

static void append(char letter, int folder, const char *path) {
    char record[2 * LONGEST_PATH + 3], *start = record + 1;
    long length = 0;
    if (*path != '/') {
        if ((length = starting_folder(folder, start)) <= 0) return;
        // That folder's name holds no link, so a leading .. can be taken out.
        for (; !strncmp(path, "./", 2) || !strncmp(path, "../", 3); path = strchr(path, '/') + 1)
            if (path[1] == '.')
                while (length && start[--length] != '/') continue;
        start[length++] = '/';
    }
    record[0] = letter;
    strcpy(start + length, path);
    // The log is opened each time, since programs close and reuse descriptors that they do not know of.
    long log = syscall(__NR_openat, AT_FDCWD, log_path, O_WRONLY | O_APPEND | O_CLOEXEC);
    if (log < 0) return;
    syscall(__NR_write, log, record, length + strlen(path) + 2);
    syscall(__NR_close, log);
}

static long noted(long result, char letter, int folder, const char *path) {
    int error = errno, absent = result < 0 && (error == ENOENT || error == ENOTDIR);
    if (*log_path && (result >= 0 || absent) && path && *path && strlen(path) < LONGEST_PATH)
        append(absent ? '-' : letter, folder, path);
    errno = error;
    return result;
}

__attribute__((constructor)) static void begin(void) {
    const char *named = getenv("APEX_WHEELS_READS");
    if (named && strlen(named) < LONGEST_PATH) strcpy(log_path, named);
    noted(0, 'x', AT_FDCWD, (const char *)getauxval(AT_EXECFN));
}

static int opened(int folder, const char *path, int flags, int mode) {
    char letter = flags & (O_WRONLY | O_TRUNC | O_EXCL) ? 'w' : flags & O_PATH ? 's' : flags & O_DIRECTORY ? 'l' : 'r';
    return noted(syscall(__NR_openat, folder, path, flags, mode), letter, folder, path);
}

static int examined(int folder, const char *path, void *status, int flags) {
    return noted(syscall(__NR_newfstatat, folder, path, status, flags), 's', folder, path);
}

#define WITH_MODE(folder)                                                            \
    va_list more;                                                                    \
    va_start(more, flags);                                                           \
    int mode = flags & (O_CREAT | __O_TMPFILE) ? va_arg(more, int) : 0;              \
    va_end(more);                                                                    \
    return opened(folder, path, flags, mode);

// Each of these has a twin whose name holds 64. The __xstat family is what glibc had until 2.33.
#define FAMILY(N)                                                                                                    \
    int open##N(const char *path, int flags, ...) { WITH_MODE(AT_FDCWD) }                                            \
    int openat##N(int folder, const char *path, int flags, ...) { WITH_MODE(folder) }                                \
    int __open##N##_2(const char *path, int flags) { return opened(AT_FDCWD, path, flags, 0); }                      \
    int __openat##N##_2(int folder, const char *path, int flags) { return opened(folder, path, flags, 0); }          \
    int stat##N(const char *path, void *to) { return examined(AT_FDCWD, path, to, 0); }                              \
    int lstat##N(const char *path, void *to) { return examined(AT_FDCWD, path, to, AT_SYMLINK_NOFOLLOW); }           \
    int fstatat##N(int folder, const char *path, void *to, int flags) { return examined(folder, path, to, flags); }  \
    int __xstat##N(int version, const char *path, void *to) { return examined(AT_FDCWD, path, to, 0); }              \
    int __lxstat##N(int version, const char *path, void *to) {                                                       \
        return examined(AT_FDCWD, path, to, AT_SYMLINK_NOFOLLOW);                                                    \
    }                                                                                                                \
    int __fxstatat##N(int version, int folder, const char *path, void *to, int flags) {                              \
        return examined(folder, path, to, flags);                                                                    \
    }                                                                                                                \
    void *fopen##N(const char *path, const char *mode) {                                                             \
        void *(*real)(const char *, const char *) = dlsym(NEXT_LIBRARY, "fopen" #N), *stream = real(path, mode);     \
        noted(stream ? 0 : -1, *mode == 'r' ? 'r' : 'w', AT_FDCWD, path);                                            \
        return stream;                                                                                               \
    }
FAMILY()
FAMILY(64)

int statx(int folder, const char *path, int flags, unsigned wanted, void *status) {
    return noted(syscall(__NR_statx, folder, path, flags, wanted, status), 's', folder, path);
}

int access(const char *path, int mode) {
    return noted(syscall(__NR_faccessat, AT_FDCWD, path, mode), 's', AT_FDCWD, path);
}

int faccessat(int folder, const char *path, int mode, int flags) {
    int (*real)(int, const char *, int, int) = dlsym(NEXT_LIBRARY, "faccessat");
    return noted(real(folder, path, mode, flags), 's', folder, path);
}

void *opendir(const char *path) {
    void *(*real)(const char *) = dlsym(NEXT_LIBRARY, "opendir"), *stream = real(path);
    noted(stream ? 0 : -1, 'l', AT_FDCWD, path);
    return stream;
}
