/*
 * Usage: deny_calls SET[,SET...] COMMAND [ARG...]
 *
 * Runs COMMAND under a seccomp filter that refuses sets of system calls, as container runtimes do:
 *
 *   process_vm  process_vm_readv and process_vm_writev
 *   ptrace      ptrace
 *   container   those calls about memory and processes that Docker's default profile refuses
 */
#define _GNU_SOURCE
#include <err.h>
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

static const struct call {
	const char *set;
	int number, error;
} calls[] = {
	{ "process_vm", SYS_process_vm_readv, EPERM },
	{ "process_vm", SYS_process_vm_writev, EPERM },
	{ "ptrace", SYS_ptrace, EPERM },
	{ "container", SYS_bpf, EPERM },
	{ "container", SYS_clone3, ENOSYS },
	{ "container", SYS_io_uring_setup, EPERM },
	{ "container", SYS_kcmp, EPERM },
	{ "container", SYS_mbind, EPERM },
	{ "container", SYS_move_pages, EPERM },
	{ "container", SYS_open_by_handle_at, EPERM },
	{ "container", SYS_perf_event_open, EPERM },
	{ "container", SYS_pidfd_getfd, EPERM },
	{ "container", SYS_process_madvise, EPERM },
	{ "container", SYS_setns, EPERM },
	{ "container", SYS_unshare, EPERM },
	{ "container", SYS_userfaultfd, EPERM },
};

static void deny(const struct call *call)
{
	struct sock_filter rules[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call->number, 1, 0),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | call->error),
	};
	struct sock_fprog filter = { .len = sizeof(rules) / sizeof(rules[0]), .filter = rules };

	if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) ||
	    prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter))
		err(1, "installing the filter");

	/* A filter that let the call through would make every test behind it pass for nothing. */
	if (syscall(call->number, -1L, -1L, -1L, -1L, -1L, -1L) != -1 || errno != call->error)
		errx(1, "the filter has no effect on call %d", call->number);
}

int main(int argc, char **argv)
{
	if (argc < 3)
		errx(2, "usage: deny_calls SET[,SET...] COMMAND [ARG...]");

	for (char *set; (set = strsep(&argv[1], ","));) {
		int denied = 0;

		for (size_t i = 0; i < sizeof(calls) / sizeof(calls[0]); i++) {
			if (!strcmp(calls[i].set, set)) {
				deny(&calls[i]);
				denied++;
			}
		}
		if (!denied)
			errx(2, "no set is named %s", set);
	}

	execvp(argv[2], argv + 2);
	err(127, "%s", argv[2]);
}
