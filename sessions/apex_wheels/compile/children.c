// Preloaded beside tracer.c, this keeps the tracer in a child whose environment was emptied, and notes each program
// that is started. One that is started and never reports to the tracer, as a statically linked one, read unknown files.
// It also notes each program that uses the network.
// A record is a letter, the program's name and a zero byte; outside.py explains the letters.
//
// These functions run between vfork and exec, so they allocate nothing but stack.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#define PRELOAD "LD_PRELOAD="
#define READS "APEX_WHEELS_READS="
#define LONGEST 8192

static char libraries[LONGEST], log_setting[LONGEST];
static __typeof__(execve) *real_execve, *real_execvpe;
static __typeof__(posix_spawn) *real_spawn, *real_spawnp;

__attribute__((constructor)) static void begin(void) {
    real_execve = dlsym(RTLD_NEXT, "execve"), real_execvpe = dlsym(RTLD_NEXT, "execvpe");
    real_spawn = dlsym(RTLD_NEXT, "posix_spawn"), real_spawnp = dlsym(RTLD_NEXT, "posix_spawnp");
    const char *preloaded = getenv("LD_PRELOAD"), *log = getenv("APEX_WHEELS_READS");
    if (!preloaded || !log) return;
    snprintf(libraries, LONGEST, "%s", preloaded);
    snprintf(log_setting, LONGEST, READS "%s", log);
}

static void note(char letter, const char *program) {
    int error = errno;
    char record[strlen(program) + 2];
    record[0] = letter;
    strcpy(record + 1, program);
    long log = syscall(SYS_openat, AT_FDCWD, log_setting + strlen(READS), O_WRONLY | O_APPEND | O_CLOEXEC);
    if (log >= 0) syscall(SYS_write, log, record, sizeof record), syscall(SYS_close, log);
    errno = error;
}

static size_t count(char *const list[]) {
    size_t length = 0;
    while (list && list[length]) length++;
    return length;
}

static const char *value_of(const char *name, char *const env[]) {
    for (; env && *env; env++)
        if (!strncmp(*env, name, strlen(name))) return *env + strlen(name);
    return NULL;
}

struct start {
    __typeof__(execve) *replace;  // one of these two is set
    __typeof__(posix_spawn) *spawn;
    pid_t *pid;
    const posix_spawn_file_actions_t *actions;
    const posix_spawnattr_t *attributes;
};

static int start(struct start how, const char *program, char *const arguments[], char *const env[]) {
    const char *theirs = value_of(PRELOAD, env) ?: "";
    int has_tracer = strstr(theirs, "/tracer.so") != NULL;
    // Only the launcher keeps the tracer and drops its variable. It gives its own account of what it reads.
    int follows = *log_setting && program && (!has_tracer || value_of(READS, env));
    char preload[strlen(theirs) + LONGEST + sizeof PRELOAD + 1], *mended[count(env) + 3], **to = mended;
    if (follows && !has_tracer) {
        stpcpy(stpcpy(stpcpy(stpcpy(preload, PRELOAD), theirs), *theirs ? ":" : ""), libraries);
        for (; env && *env; env++)
            if (strncmp(*env, PRELOAD, strlen(PRELOAD)) && strncmp(*env, READS, strlen(READS))) *to++ = *env;
        *to++ = preload, *to++ = log_setting, *to = NULL;
        env = mended;
    }
    if (follows) note('e', program);
    int result = how.replace ? how.replace(program, arguments, env)
                             : how.spawn(how.pid, program, how.actions, how.attributes, arguments, env);
    if (follows && result) note('f', program);
    return result;
}

int execve(const char *program, char *const arguments[], char *const env[]) {
    if (!real_execve) begin();  // another library's constructor may run first
    return start((struct start){real_execve}, program, arguments, env);
}

int execvpe(const char *program, char *const arguments[], char *const env[]) {
    if (!real_execvpe) begin();
    return start((struct start){real_execvpe}, program, arguments, env);
}

int execv(const char *program, char *const arguments[]) { return execve(program, arguments, environ); }
int execvp(const char *program, char *const arguments[]) { return execvpe(program, arguments, environ); }

#define SPAWN(name, real)                                                                                 \
    int name(pid_t *pid, const char *program, const posix_spawn_file_actions_t *actions,                  \
             const posix_spawnattr_t *attributes, char *const arguments[], char *const env[]) {           \
        if (!real) begin();                                                                               \
        return start((struct start){NULL, real, pid, actions, attributes}, program, arguments, env);      \
    }
SPAWN(posix_spawn, real_spawn)
SPAWN(posix_spawnp, real_spawnp)

int connect(int socket, __CONST_SOCKADDR_ARG to, socklen_t length) {
    const struct sockaddr *address = to.__sockaddr__;
    int result = syscall(SYS_connect, socket, address, length);
    int is_under_way = result == 0 || errno == EINPROGRESS;
    if (*log_setting && is_under_way && (address->sa_family == AF_INET || address->sa_family == AF_INET6))
        note('n', program_invocation_short_name);
    return result;
}
