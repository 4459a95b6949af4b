// Loads a library, and prints what it finds there. Built with -DPLUGIN, it is such a library.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>

#ifdef PLUGIN
int plugin_is_here;
#else
int main(int count, char** words) {
  if (count != 2 || dlerror() != NULL) return 2;
  void* library = dlopen(words[1], RTLD_NOW);
  if (library == NULL) return puts(dlerror()), 1;
  if (dlsym(library, "plugin_is_here") != NULL) return puts("plugin"), 0;

  // As NCCL does.
  void** (*get_list)(int*) = dlvsym(library, "ibv_get_device_list", "IBVERBS_1.1");
  const char* (*get_name)(void*) = dlvsym(library, "ibv_get_device_name", "IBVERBS_1.1");
  void** list = get_list(NULL);
  puts(list != NULL && *list != NULL ? get_name(*list) : "no device");
  return 0;
}
#endif
