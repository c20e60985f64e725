/* Preloaded into a stock program, it gives that a second thread, which only sleeps. */
#include <err.h>
#include <pthread.h>
#include <signal.h>
#include <unistd.h>

static void *sleep_for_ever(void *unused)
{
	sigset_t all;

	/* Signals are for the program's own thread. */
	sigfillset(&all);
	pthread_sigmask(SIG_BLOCK, &all, NULL);
	for (;;)
		pause();
	return unused;
}

__attribute__((constructor)) static void start_thread(void)
{
	pthread_t thread;

	if (pthread_create(&thread, NULL, sleep_for_ever, NULL))
		errx(1, "cannot start a second thread");
}
