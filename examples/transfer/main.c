/* Sends a file to a second process over RDMA. See transfer.h. */
#include "transfer.h"
#include <err.h>
#include <fcntl.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

static int run_receiver(int socket, const char *path)
{
    struct peer peer = peer_open(socket);
    int output = open(path, O_WRONLY | O_CREAT | O_EXCL, 0666);
    if (output < 0)
        err(EXIT_FAILURE, "%s", path);
    receive_file(&peer, output);
    peer_close(&peer);
    if (close(output) != 0)
        err(EXIT_FAILURE, "%s", path);
    return EXIT_SUCCESS;
}

int main(int argc, char **argv)
{
    bool mapped = argc > 1 && strcmp(argv[1], "--mapped") == 0;
    if (argc != 3 + mapped)
        errx(2, "usage: example-transfer [--mapped] FILE NEW-FILE");
    const char *from = argv[argc - 2], *to = argv[argc - 1];
    struct stat file;
    int input = open(from, O_RDONLY), sockets[2];
    if (input < 0 || fstat(input, &file) != 0)
        err(EXIT_FAILURE, "%s", from);
    if (!S_ISREG(file.st_mode))
        errx(EXIT_FAILURE, "%s is not a regular file", from);

    /* Before any device is opened, since pools and contexts stay with the process that made them. */
    pid_t receiver = socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets) == 0 ? fork() : -1;
    if (receiver < 0)
        err(EXIT_FAILURE, "cannot start the receiver");
    close(sockets[receiver == 0 ? 0 : 1]);
    if (receiver == 0)
        return run_receiver(sockets[1], to);

    struct peer peer = peer_open(sockets[0]);
    send_file(&peer, input, (size_t)file.st_size, mapped);
    peer_close(&peer);
    int outcome = -1;
    waitpid(receiver, &outcome, 0);
    return outcome == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
