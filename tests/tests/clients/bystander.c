/* A program that uses no RDMA. It prints what the C library does for it, which must be the same under urxe. */
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <glob.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#ifdef __x86_64__
#define FIRST_GLIBC "GLIBC_2.2.5"
#else
#define FIRST_GLIBC "GLIBC_2.17"
#endif

/* Declares old_NAME as the version of NAME that the oldest programs were linked with. */
#define OLD(name) extern typeof(name) old_##name; __asm__(".symver old_" #name ", " #name "@" FIRST_GLIBC)
OLD(glob);
OLD(nftw);
OLD(posix_spawn);
OLD(realpath);

void closefrom(int) __attribute__((weak));

#define SHOW(call) (errno = 0, show(#call, (long)(call)))

static void show(const char *call, long result)
{
	printf("%s = %ld, errno %d\n", call, result, errno);
}

static int visit(const char *path, const struct stat *status, int kind, struct FTW *place)
{
	return !(path && status && kind >= 0 && place) ? -1 : FTW_SKIP_SUBTREE;
}

static int spawn_script(typeof(posix_spawn) *spawn)
{
	pid_t child;
	int status, error = spawn(&child, "./script", NULL, NULL, (char *[]){ "script", NULL }, environ);
	return error ? -error : waitpid(child, &status, 0) == child ? status : -1;
}

/* Each old version does something else here than the current one, except on Arm, which has only an old glob. */
static void versions(void)
{
	/* make 4.2.1 leaves gl_lstat unset, which only the old version does not call. */
	glob_t matches = { .gl_opendir = (void *)opendir, .gl_readdir = (void *)readdir, .gl_closedir = (void *)closedir, .gl_stat = (void *)stat };
	SHOW(old_glob("/dev/null", GLOB_ALTDIRFUNC, NULL, &matches));
	unlink("dangling");
	SHOW(symlink("nowhere", "dangling"));
	matches.gl_lstat = (void *)lstat;
	SHOW(old_glob("dangling", GLOB_ALTDIRFUNC, NULL, &matches));
	SHOW(glob("dangling", GLOB_ALTDIRFUNC, NULL, &matches));
	SHOW(!old_realpath("/", NULL));
	SHOW(!realpath("/", NULL));
	SHOW(old_nftw(".", visit, 4, FTW_ACTIONRETVAL));
	SHOW(nftw(".", visit, 4, FTW_ACTIONRETVAL));
	/* Only the old version hands a file without #! to the shell. */
	int script = open("script", O_WRONLY | O_CREAT | O_TRUNC, 0700);
	SHOW(write(script, "exit 3\n", 7) + close(script));
	SHOW(spawn_script(old_posix_spawn));
	SHOW(spawn_script(posix_spawn));
}

static void probes(void)
{
	const char *names[] = { "closefrom", "close_range", "execveat", "stat", "fstatat64", "statx", "mlock2", "__xstat" };
	for (size_t i = 0; i < sizeof(names) / sizeof(*names); i++) {
		int is_found = !!dlsym(RTLD_DEFAULT, names[i]), has_error = !!dlerror();
		printf("%s: %d %d %d\n", names[i], is_found, has_error, !!dlsym(RTLD_NEXT, names[i]));
	}
	int fd = dup2(0, 100);
	SHOW(access("/", F_OK));
	SHOW(!closefrom);
	if (closefrom)
		closefrom(fd);
	SHOW(fcntl(fd, F_GETFD));
}

/* Prints how the name of the file that holds `address` begins. */
static void show_file(void *address)
{
	Dl_info place;
	printf(" %.7s", dladdr(address, &place) ? basename(place.dli_fname) : "none");
}

int main(int argc, char **argv)
{
	if (argc == 1) {
		versions();
		probes();
	} else if (!strcmp(argv[1], "stat")) {
		return stat(argv[2], &(struct stat){ 0 });
	} else {
		for (char **name = argv + 2; *name; name++) {
			printf("%s", *name);
			show_file(dlsym(RTLD_DEFAULT, *name));
			show_file(dlsym(RTLD_NEXT, *name));
			show_file(dlsym(dlopen(NULL, RTLD_NOW), *name));
			puts("");
		}
	}
}
