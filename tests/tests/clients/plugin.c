/* A library whose look-ups succeed only if the loader sees that they come from here. */
#include <assert.h>
#include <dlfcn.h>

#ifdef __x86_64__
#define FIRST_GLIBC "GLIBC_2.2.5"
#else
#define FIRST_GLIBC "GLIBC_2.17"
#endif

/* A name of ours, in a library that is not rdma-core's. */
int ibv_fork_init(void)
{
	return 42;
}

void look_around(void)
{
	/* The plugin was loaded with RTLD_LOCAL, so nobody else has these in scope. */
	assert(dlsym(RTLD_DEFAULT, "look_around") == (void *)look_around);
	assert(dlsym(RTLD_NEXT, "cos") && dlvsym(RTLD_NEXT, "cos", FIRST_GLIBC));
	assert(!dlsym(RTLD_NEXT, "look_around"));
	/* The plugin's RUNPATH is $ORIGIN/beside. */
	assert(dlopen("libbeside.so", RTLD_NOW));
}
