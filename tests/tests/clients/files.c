/* The kernel's RDMA files, and everybody else's. */
#include "fixture.h"

#include <dirent.h>
#include <ftw.h>
#include <glob.h>
#include <limits.h>
#include <pthread.h>
#include <rdma/rdma_netlink.h>
#include <linux/netlink.h>
#include <sys/stat.h>

#define DEVICE "/sys/class/infiniband/rxe0"
#define PORT DEVICE "/ports/1"
#define NODE "/dev/infiniband/uverbs0"

/* The first line of a file, or "" if there is none. */
static const char *line(const char *format, int index)
{
	static char path[PATH_MAX], text[256];
	snprintf(path, sizeof(path), format, index);
	FILE *file = fopen(path, "r");
	if (!file)
		return "";
	CHECK(fgets(text, sizeof(text), file) && !fclose(file));
	return strtok(text, "\n");
}

static int counters_seen;

static int visit(const char *path, const struct stat *status, int kind, struct FTW *place)
{
	if (kind == FTW_F && S_ISREG(status->st_mode) && !strcmp(path + place->base, "port_xmit_data"))
		counters_seen += !strcmp(line(path, 0), "0");
	return 0;
}

static void free_names(struct dirent **names, int count)
{
	while (count--)
		free(names[count]);
	free(names);
}

void every_way_of_reading_finds_them(void)
{
	struct stat status;
	struct statx extended;
	struct dirent **names;
	glob_t matches;
	char text[PATH_MAX] = "";
	CHECK(!stat(NODE, &status) && S_ISCHR(status.st_mode));
	CHECK(!access(NODE, R_OK | W_OK) && !close(open(NODE, O_RDWR)));
	CHECK(!fstatat(AT_FDCWD, "/sys/class/infiniband", &status, 0) && S_ISDIR(status.st_mode));
	CHECK(!statx(AT_FDCWD, PORT "/rate", 0, STATX_MODE, &extended) && S_ISREG(extended.stx_mode));
	CHECK(read(openat(open(PORT, O_DIRECTORY), "link_layer", O_RDONLY), text, 64) > 0 && !strcmp(text, "Ethernet\n"));
	CHECK(!strcmp(line(realpath(PORT "/state", text), 0), "4: ACTIVE"));
	CHECK(!strcmp(line("/sys/class/infiniband_verbs/uverbs%d/ibdev", 0), "rxe0"));
	CHECK(scandir("/sys/class/infiniband/", &names, NULL, alphasort) == 3 && !strcmp(names[2]->d_name, "rxe0"));
	free_names(names, 3);
	EQUAL(scandirat(AT_FDCWD, DEVICE "/ports", &names, NULL, alphasort), 3);
	free_names(names, 3);
	CHECK(freopen(PORT "/link_layer", "r", stdin) && getchar() == 'E');
	CHECK(!nftw(PORT, visit, 8, FTW_PHYS) && counters_seen == 1);
	/* A size that the compiler cannot know makes it call the fortified functions. */
	volatile size_t size = sizeof(text);
	CHECK(readlink(DEVICE, text, size) > 0 && readlinkat(AT_FDCWD, DEVICE, text, size) > 0);
	CHECK(!strcmp(realpath(DEVICE, (char[4096]){ 0 }), "/sys/devices/virtual/infiniband/rxe0"));
	CHECK(!glob("/sys/class/infiniband/*/ports/*", 0, NULL, &matches) && !strcmp(matches.gl_pathv[0], PORT));
	globfree(&matches);
}

void every_spelling_finds_them(void)
{
	char text[64] = "";
	glob_t matches;
	CHECK(!strcmp(line("//sys/./class//net/../infiniband/rxe0/node_desc", 0), "urxe"));
	CHECK(read(openat(open("/sys", O_DIRECTORY), "class/infiniband/rxe0/node_desc", O_RDONLY), text, 4) == 4);
	CHECK(!strcmp(text, "urxe"));
	CHECK(!chdir("/sys/class") && !strcmp(line("infiniband/rxe0/node_desc", 0), "urxe"));
	CHECK(!glob("infiniband/*", 0, NULL, &matches) && !strcmp(matches.gl_pathv[0], "infiniband/rxe0"));
	globfree(&matches);
	CHECK(!chdir(PORT) && !strcmp(realpath(".", (char[PATH_MAX]){ 0 }), "/sys/devices/virtual/infiniband/rxe0/ports/1"));
}

static long number_at(int directory, const char *path)
{
	char text[32] = "";
	int fd = openat(directory, path, O_RDONLY);
	CHECK(read(fd, text, sizeof(text) - 1) > 0 && !close(fd));
	return atol(text);
}

void a_relative_path_reads_the_current_counters(void)
{
	PAIR(a, b);
	int port = open(PORT, O_DIRECTORY), counters = openat(port, "counters", O_DIRECTORY);
	CHECK(!chdir(PORT "/counters"));
	/* More rounds than there are stored trees. */
	for (long round = 0, before = 0; round < 40; round++) {
		EQUAL(reach(a, IBV_WR_RDMA_WRITE, b->memory, b->mr->rkey), IBV_WC_SUCCESS);
		long now = number_at(counters, "port_xmit_data");
		CHECK(now > before);
		CHECK(number_at(port, "counters/port_xmit_data") >= now && number_at(AT_FDCWD, "port_xmit_data") >= now);
		CHECK(atol(line("../counters/./port_xmit_data", 0)) >= now);
		before = now;
	}
	close_node(a);
	close_node(b);
}

void netlink_answers_each_way_of_sending(void)
{
	struct sockaddr_nl kernel = { .nl_family = AF_NETLINK };
	struct nlmsghdr request = { sizeof(request), RDMA_NL_GET_TYPE(RDMA_NL_NLDEV, RDMA_NLDEV_CMD_GET), NLM_F_REQUEST | NLM_F_DUMP, 7, 0 };
	struct iovec halves[] = { { &request, 6 }, { NULL, 0 }, { (char *)&request + 6, sizeof(request) - 6 } };
	struct msghdr unnamed = { .msg_iov = halves, .msg_iovlen = 3 }, named = unnamed;
	named.msg_name = &kernel, named.msg_namelen = sizeof(kernel);
	for (int way = 0; way < 5; way++) {
		char reply[4096];
		int fd = socket(AF_NETLINK, SOCK_RAW, NETLINK_RDMA);
		ssize_t sent = way == 0 ? send(fd, &request, sizeof(request), 0) :
			       way == 1 ? sendto(fd, &request, sizeof(request), 0, NULL, 0) :
			       way == 2 ? sendto(fd, &request, sizeof(request), 0, (struct sockaddr *)&kernel, sizeof(kernel)) :
					  sendmsg(fd, way == 3 ? &unnamed : &named, 0);
		EQUAL(sent, sizeof(request));
		ssize_t length = recv(fd, reply, sizeof(reply), MSG_DONTWAIT);
		CHECK(length > 0 && memmem(reply, length, "rxe0", 5) && !close(fd));
	}
	/* A request to another process that is not there stays refused. */
	kernel.nl_pid = 0x7fffffff;
	CHECK(sendmsg(socket(AF_NETLINK, SOCK_RAW, NETLINK_RDMA), &named, 0) < 0 && errno == ECONNREFUSED);
}

void they_cannot_be_changed(void)
{
	CHECK(open(PORT "/state", O_WRONLY | O_TRUNC) < 0 && !fopen(PORT "/state", "r+"));
	CHECK(open(DEVICE "/new", O_WRONLY | O_CREAT, 0600) < 0 && access(DEVICE "/new", F_OK));
	CHECK(!strcmp(line(PORT "/state", 0), "4: ACTIVE"));
}

void they_agree_with_the_verbs(void)
{
	struct ibv_context *context = open_device();
	struct ibv_port_attr port;
	struct ibv_gid_entry entry;
	union ibv_gid gid;
	EQUAL(ibv_query_port(context, 1, &port), 0);
	EQUAL(strtol(line(PORT "/cap_mask", 0), NULL, 16), port.port_cap_flags);
	EQUAL(atoi(line(PORT "/state", 0)), port.state);
	EQUAL(atoi(line(PORT "/phys_state", 0)), port.phys_state);
	for (int index = 0; index < port.gid_tbl_len; index++) {
		int used = !ibv_query_gid_ex(context, 1, index, &entry, 0);
		CHECK(!strcmp(line(PORT "/gid_attrs/types/%d", index), used ? "RoCE v2" : ""));
		if (used)
			CHECK(inet_pton(AF_INET6, line(PORT "/gids/%d", index), &gid) && !memcmp(&gid, &entry.gid, sizeof(gid)));
	}
	EQUAL(ibv_close_device(context), 0);
}

static int allocations;

void *malloc(size_t size)
{
	extern void *__libc_malloc(size_t);
	allocations++;
	return __libc_malloc(size);
}

void other_paths_pass_untouched_even_the_first_time(void)
{
	struct stat status;
	const char *volatile null = NULL;
	char target[64];
	allocations = 0;
	errno = EDOM;
	umask(0);
	CHECK(!close(open("file", O_CREAT | O_WRONLY, 0651)) && !stat("file", &status));
	EQUAL(status.st_mode & 0777, 0651);
	CHECK(readlink("/proc/self/cwd", target, sizeof(target)) > 0 && !access("/dev/null", W_OK));
	EQUAL(errno, EDOM);
	CHECK(access("/sys/class/infiniband_other", F_OK) && errno == ENOENT);
	CHECK(access("infiniband/rxe0", F_OK) && errno == ENOENT);
	CHECK(open(null, O_RDONLY) < 0 && errno == EFAULT);
	EQUAL(allocations, 0);
	CHECK(!unlink("file"));
}

static void *open_fifo(void *path)
{
	open(path, O_RDONLY);
	return NULL;
}

void a_thread_can_be_cancelled_in_open(void)
{
	pthread_t thread;
	void *result;
	CHECK(!mkfifo("fifo", 0600) && !pthread_create(&thread, NULL, open_fifo, "fifo"));
	CHECK(!pthread_cancel(thread) && !pthread_join(thread, &result) && result == PTHREAD_CANCELED);
	CHECK(!unlink("fifo"));
}
