/* Linked with libibverbs.a, as a program or as a library. It looks for devices twice, and finds none. */
#include <infiniband/verbs.h>

#ifdef LIBRARY
#include <dlfcn.h>

/* Debian's archive is compiled for executables, and so needs stderr in the file that it is linked into. */
__attribute__((visibility("hidden"))) void *stderr;

__attribute__((constructor)) static void copy_stderr(void)
{
	stderr = *(void **)dlsym(RTLD_DEFAULT, "stderr");
}
#endif

int main(void)
{
	int first = 0, second = 0;
	ibv_get_device_list(&first);
	ibv_get_device_list(&second);
	return first + second;
}
