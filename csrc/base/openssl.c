#include "base/openssl.h"

#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

pc_openssl_functions pc_openssl;

static char python_module[4096], chosen[4096];

/* Every name has a version: macOS ends a process that loads its own plain libssl.dylib. */
static const char *const SYSTEM_LIBRARIES[] = {
#ifdef __APPLE__
    "libssl.3.dylib",
    "/opt/homebrew/opt/openssl@3/lib/libssl.3.dylib",
    "/usr/local/opt/openssl@3/lib/libssl.3.dylib",
    "/opt/local/lib/libssl.3.dylib",
    "libssl.1.1.dylib",
#else
    "libssl.so.3",
    "libssl.so.4",
    "libssl.so.1.1",
#endif
};

void pc_openssl_locate(const char *module, const char *library) {
    snprintf(python_module, sizeof python_module, "%s", module);
    snprintf(chosen, sizeof chosen, "%s", library);
}

/* dlsym also searches what a file is linked to, so `path` may be libssl or a module that uses it. */
static bool load_from(const char *path, char *problem) {
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    bool whole = library;
#define FIND(result, name, ...) whole = whole && (pc_openssl.name = (result(*)(__VA_ARGS__))dlsym(library, #name));
    PC_OPENSSL_FUNCTIONS(FIND)
    if (whole) return true;
    size_t used = strlen(problem);
    const char *reason = dlerror();
    snprintf(problem + used, PC_PROBLEM_BYTES - used, "%s%s", used ? "; " : "", reason ? reason : "it is too old");
    if (library) dlclose(library);
    return false;
}

bool pc_openssl_load(char *problem) {
    if (*chosen) return load_from(chosen, problem);
    if (*python_module && load_from(python_module, problem)) return true;
    for (size_t i = 0; i < sizeof SYSTEM_LIBRARIES / sizeof *SYSTEM_LIBRARIES; i++)
        if (load_from(SYSTEM_LIBRARIES[i], problem)) return true;
    return false;
}
