/* A library that has its own functions of glibc's names, and that comes after the preload in the search order. */
#include <stdio.h>

/* As libbsd's, this has a version of its own. */
void closefrom(int first)
{
	printf("the library's closefrom(%d)\n", first);
}

int access(const char *path, int mode)
{
	return printf("the library's access(%s, %d)\n", path, mode);
}
