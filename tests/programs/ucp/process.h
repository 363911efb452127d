// A peer in a process of its own. Each side's worker is its `a`.
#include "harness.h"

#include <signal.h>
#include <sys/wait.h>

// The address of the other process's worker.
extern char their_address[4096];

// Like fork(). Then connects each side's `a` to the other's, having opened it unless the parent already has.
pid_t fork_peer(void);
// Returns once each side has had a message from the other, so that their connection is made.
void exchange_greetings(void);
// Notes between the two, which rucx does not carry. `hear` progresses until one comes.
void tell(const void *note, size_t size);
void hear(void *note, size_t room);
#define NOD() tell("", 1)
#define AWAIT_NOD() hear(&(char){0}, 1)

void kill_peer(pid_t peer);
// Progresses until the peer has exited, and checks that it succeeded.
void await_peer(pid_t peer);
