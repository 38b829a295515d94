/* Sets LD_PRELOAD to $LIST, and has a shell run $SCRIPT by each of the C library's ways to start a program. */
#include "fixture.h"

#include <spawn.h>

enum { WAYS = 13 };

static int wait_for(pid_t child)
{
	int status;
	EQUAL(waitpid(child, &status, 0), child);
	return status;
}

static int execute(int way, char *script)
{
	char *arguments[] = { "sh", "-c", script, NULL };
	pid_t child = vfork();
	if (child)
		return wait_for(child);
	switch (way) {
	case 0: execve("/bin/sh", arguments, environ); break;
	case 1: execvpe("sh", arguments, environ); break;
	case 2: fexecve(open("/bin/sh", O_RDONLY), arguments, environ); break;
	case 3: execveat(AT_FDCWD, "/bin/sh", arguments, environ, 0); break;
	case 4: execv("/bin/sh", arguments); break;
	case 5: execvp("sh", arguments); break;
	/* These have more arguments than there are registers for. */
	case 6: execl("/bin/sh", "sh", "-c", "eval \"$7\"", "0", "1", "2", "3", "4", "5", "6", script, NULL); break;
	case 7: execlp("sh", "sh", "-c", "eval \"$7\"", "0", "1", "2", "3", "4", "5", "6", script, NULL); break;
	case 8: execle("/bin/sh", "sh", "-c", "eval \"$7\"", "0", "1", "2", "3", "4", "5", "6", script, NULL, environ); break;
	}
	_exit(127);
}

static int start(int way, char *script)
{
	char *arguments[] = { "sh", "-c", script, NULL };
	pid_t child;
	switch (way) {
	case 9: return posix_spawn(&child, "/bin/sh", NULL, NULL, arguments, environ) ?: wait_for(child);
	case 10: return posix_spawnp(&child, "sh", NULL, NULL, arguments, environ) ?: wait_for(child);
	case 11: return system(script);
	case 12: return pclose(popen(script, "w"));
	default: return execute(way, script);
	}
}

void every_way(void)
{
	for (int way = 0; way < WAYS; way++) {
		EQUAL(setenv("LD_PRELOAD", getenv("LIST"), 1), 0);
		EQUAL(start(way, getenv("SCRIPT")), 0);
	}
	EQUAL(setenv("LD_PRELOAD", getenv("LIST"), 1), 0);
	CHECK(execl("/nowhere", "nowhere", NULL) == -1 && errno == ENOENT);
	CHECK(execvp("nowhere", (char *[]){ "nowhere", NULL }) == -1 && errno == ENOENT);
}
