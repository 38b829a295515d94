/* Regions whose memory the program unmaps or frees without deregistering them. */
#include "fixture.h"
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <malloc.h>
#include <pthread.h>
#include <sys/prctl.h>
#include <sys/shm.h>
#include <sys/syscall.h>

enum { PAGE = 4096, LARGE = 1 << 20, WRITABLE = PROT_READ | PROT_WRITE, ANONYMOUS = MAP_PRIVATE | MAP_ANONYMOUS };

/* Each way has memory to begin with, and a call that takes away at least the page in the middle of it. */
struct way {
	char *(*get)(void);
	void (*lose)(char *);
};

static char *mapped(void) { return map(LARGE, WRITABLE); }
static void unmap(char *memory) { EQUAL(munmap(memory, LARGE), 0); }
static void shrink(char *memory) { CHECK(mremap(memory, LARGE, PAGE, 0) == memory); }
static void map_over(char *memory) { CHECK(mmap(memory, LARGE, WRITABLE, ANONYMOUS | MAP_FIXED, -1, 0) == memory); }
static void detach(char *memory) { EQUAL(shmdt(memory), 0); }
static void release(char *memory) { free(memory); }
static void reallocate(char *memory) { CHECK(realloc(memory, PAGE)); }

static void move_away(char *memory)
{
	CHECK(mremap(memory, LARGE, LARGE, MREMAP_MAYMOVE | MREMAP_FIXED, mapped()) != MAP_FAILED);
}

static void move_over(char *memory)
{
	CHECK(mremap(mapped(), LARGE, LARGE, MREMAP_MAYMOVE | MREMAP_FIXED, memory) == memory);
}

static char *attached(void)
{
	int segment = shmget(IPC_PRIVATE, LARGE, 0600);
	char *memory = shmat(segment, NULL, 0);
	CHECK(memory != (void *)-1 && !shmctl(segment, IPC_RMID, NULL));
	return memory;
}

static char *block_with_a_mapping(void)
{
	CHECK(mallopt(M_MMAP_THRESHOLD, LARGE / 2));
	return malloc(LARGE);
}

/* Freeing it shrinks the heap. The hole below it serves the allocations that come later. */
static char *block_at_the_heaps_end(void)
{
	CHECK(mallopt(M_MMAP_THRESHOLD, 16 * LARGE) && mallopt(M_TRIM_THRESHOLD, 2 * PAGE) && mallopt(M_TOP_PAD, 0));
	char *volatile hole = malloc(8 * LARGE), *volatile wall = malloc(LARGE), *block = malloc(LARGE);
	CHECK(hole && wall && block);
	free(hole);
	return block;
}

static const struct way WAYS[] = {
	{ mapped, unmap },
	{ mapped, shrink },
	{ mapped, map_over },
	{ mapped, move_away },
	{ mapped, move_over },
	{ attached, detach },
	{ block_with_a_mapping, release },
	{ block_with_a_mapping, reallocate },
	{ block_at_the_heaps_end, release },
};

static struct ibv_mr *registered(struct node *node, char *memory, int access)
{
	struct ibv_mr *mr = ibv_reg_mr(node->pd, memory, LARGE, access);
	CHECK(mr);
	return mr;
}

static char *middle_page(char *memory)
{
	return (char *)(((uintptr_t)memory + LARGE / 2) & -(uintptr_t)PAGE);
}

static enum ibv_wc_status add_one(struct node *node, char *word, uint32_t rkey)
{
	struct ibv_send_wr wr = { .opcode = IBV_WR_ATOMIC_FETCH_AND_ADD, .wr.atomic = { (uintptr_t)word, 1, 0, rkey } };
	EQUAL(post(node, wr, 8), 0);
	return completion(node).status;
}

/* Runs `test` in a child, and returns what that wrote to standard error. */
static char *stderr_of(void (*test)(const struct way *, int), const struct way *way, int variant)
{
	static char text[4096];
	int ends[2], status;
	EQUAL(pipe(ends), 0);
	pid_t child = fork();
	if (!child) {
		dup2(ends[1], 2);
		test(way, variant);
		_exit(0);
	}
	close(ends[1]);
	EQUAL(waitpid(child, &status, 0), child);
	ssize_t length = read(ends[0], text, sizeof text - 1);
	close(ends[0]);
	text[length] = 0;
	if (status)
		fprintf(stderr, "way %td, variant %d: %s", way - WAYS, variant, text);
	EQUAL(status, 0);
	return text;
}

static void reach_lost_page(const struct way *way, int variant)
{
	enum ibv_wr_opcode opcode = (enum ibv_wr_opcode[]){ IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ, IBV_WR_SEND }[variant / 2];
	PAIR(a, b);
	exchange(a, b);
	char *memory = way->get(), *page = middle_page(memory);
	uint32_t rkey = registered(b, memory, ALL_ACCESS)->rkey;
	EQUAL(reach(a, IBV_WR_RDMA_WRITE, page, rkey), IBV_WC_SUCCESS);
	way->lose(memory);
	/* The library must not learn of the loss from this call. */
	int is_mapped_anew = variant % 2;
	if (is_mapped_anew)
		*(char *)syscall(SYS_mmap, page, PAGE, WRITABLE, ANONYMOUS | MAP_FIXED, -1, 0) = 'n';
	*a->memory = 'p';
	enum ibv_wc_status status = opcode == IBV_WR_SEND ? add_one(a, page, rkey) : reach(a, opcode, page, rkey);
	CHECK(status == IBV_WC_REM_ACCESS_ERR || status == IBV_WC_REM_OP_ERR);
	CHECK(*a->memory == 'p' && (!is_mapped_anew || *page == 'n'));
}

void a_request_for_lost_pages_fails_and_one_line_names_the_region(void)
{
	for (const struct way *way = WAYS; way < (&WAYS)[1]; way++)
		for (int variant = 0; variant < 6; variant++) {
			char *text = stderr_of(reach_lost_page, way, variant);
			CHECK(strstr(text, "the region of 1048576 bytes at 0x") && strchr(text, '\n') == strrchr(text, '\n'));
		}
}

static void *write_until_it_fails(void *argument)
{
	struct node *node = argument;
	struct ibv_mr *mr = node->qp->qp_context;
	struct ibv_send_wr wr = { .opcode = IBV_WR_RDMA_WRITE, .wr.rdma = { (uintptr_t)middle_page(mr->addr), mr->rkey } };
	do
		EQUAL(post(node, wr, SIZE), 0);
	while (completion(node).status == IBV_WC_SUCCESS);
	return NULL;
}

static void lose_under_traffic(const struct way *way, int rounds)
{
	while (rounds--) {
		PAIR(a, b);
		pthread_t thread;
		char *memory = way->get();
		volatile char *page = middle_page(memory);
		a->qp->qp_context = registered(b, memory, ALL_ACCESS);
		*page = 0, *a->memory = 1;
		EQUAL(pthread_create(&thread, NULL, write_until_it_fails, a), 0);
		while (!*page)
			sched_yield();
		way->lose(memory);
		EQUAL(pthread_join(thread, NULL), 0);
		CHECK((way->lose != map_over && way->lose != move_over) || !*page);
	}
}

void pages_may_go_while_a_peer_writes_them(void)
{
	for (const struct way *way = WAYS; way < (&WAYS)[1]; way++)
		stderr_of(lose_under_traffic, way, way->get == block_at_the_heaps_end ? 1 : 10);
}

static void use_what_is_left(const struct way *way, int unused)
{
	(void)unused;
	PAIR(a, b);
	/* A stale region that is never used, and a new one at its addresses. */
	char *memory = way->get();
	struct ibv_mr *stale = registered(b, memory, ALL_ACCESS);
	way->lose(memory);
	map_over(memory);
	struct ibv_mr *mr = registered(b, memory, ALL_ACCESS);
	/* Calls that fail, or that take only a part of the region. */
	EQUAL(munmap(memory + 1, LARGE), -1);
	CHECK(mmap(memory, LARGE, WRITABLE, MAP_FIXED | MAP_PRIVATE, -1, 0) == MAP_FAILED);
	EQUAL(munmap(memory + PAGE, PAGE), 0);
	for (int page = 0; page < 4; page += 2)
		EQUAL(reach(a, IBV_WR_RDMA_WRITE, memory + page * PAGE + (page ? 0 : PAGE - 64), mr->rkey), IBV_WC_SUCCESS);
	EQUAL(ibv_dereg_mr(stale), 0);

	/* A block that stays in the heap keeps its pages, so a cache may use its region when it is allocated again. */
	CHECK(mallopt(M_MMAP_THRESHOLD, 16 * LARGE) && mallopt(M_TRIM_THRESHOLD, 16 * LARGE));
	char *block = malloc(LARGE), *volatile page = middle_page(block);
	mr = registered(b, block, ALL_ACCESS);
	free(block);
	CHECK((block = malloc(LARGE)) && block < page && page + 64 < block + LARGE);
	EQUAL(reach(a, IBV_WR_RDMA_WRITE, page, mr->rkey), IBV_WC_SUCCESS);
}

void pages_that_stay_and_regions_that_lie_unused_see_no_change(void)
{
	CHECK(!*stderr_of(use_what_is_left, WAYS, 0));
}

void on_demand_regions_work_where_the_kernel_may_not_copy(void)
{
	struct sock_filter rules[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 1, 0),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_writev, 0, 1),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
	};
	EQUAL(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
	EQUAL(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){ sizeof rules / sizeof *rules, rules }), 0);
	PAIR(a, b);
	char *memory = mapped();
	uint32_t rkey = registered(b, memory, ALL_ACCESS | IBV_ACCESS_ON_DEMAND)->rkey;
	*a->memory = 6;
	EQUAL(reach(a, IBV_WR_RDMA_WRITE, memory, rkey), IBV_WC_SUCCESS);
	EQUAL(add_one(a, memory, rkey), IBV_WC_SUCCESS);
	EQUAL(reach(a, IBV_WR_RDMA_READ, memory, rkey), IBV_WC_SUCCESS);
	EQUAL(*a->memory, 7);
	EQUAL(mprotect(memory, LARGE, PROT_NONE), 0);
	EQUAL(reach(a, IBV_WR_RDMA_WRITE, memory, rkey), IBV_WC_REM_ACCESS_ERR);
}
