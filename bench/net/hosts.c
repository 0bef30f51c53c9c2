#include "hosts.h"

#include <fcntl.h>
#include <sched.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int namespaces[2];

static void require(bool holds, const char *what)
{
    if (holds)
        return;
    fprintf(stderr, "hosts: this failed: %s\n", what);
    exit(1);
}

static void write_file(const char *path, const char *text)
{
    int fd = open(path, O_WRONLY);
    require(fd >= 0 && write(fd, text, strlen(text)) > 0, path);
    close(fd);
}

void hosts_enter(int host)
{
    require(setns(namespaces[host], CLONE_NEWNET) == 0, "setns");
}

void hosts_run(int host, const char *format, ...)
{
    char command[512] = "PATH=$PATH:/sbin:/usr/sbin; ";
    va_list args;
    va_start(args, format);
    vsnprintf(command + strlen(command), sizeof command - strlen(command), format, args);
    va_end(args);
    int home = open("/proc/thread-self/ns/net", O_RDONLY | O_CLOEXEC);
    hosts_enter(host);
    require(system(command) == 0, command);
    require(setns(home, CLONE_NEWNET) == 0, "setns");
    close(home);
}

bool hosts_create(void)
{
    char user[32], group[32];
    snprintf(user, sizeof user, "0 %u 1", getuid());
    snprintf(group, sizeof group, "0 %u 1", getgid());
    if (unshare(CLONE_NEWUSER) != 0)
        return false;
    write_file("/proc/self/setgroups", "deny");
    write_file("/proc/self/uid_map", user);
    write_file("/proc/self/gid_map", group);
    for (int host = 0; host < 2; host++) {
        require(unshare(CLONE_NEWNET) == 0, "unshare");
        namespaces[host] = open("/proc/self/ns/net", O_RDONLY);
        hosts_run(host, "ip link set lo up");
    }
    return true;
}

static void await_wire(int wire)
{
    for (int host = 0; host < 2; host++)
        hosts_run(host, "until ip link show wire%d | grep -q 'state UP'; do sleep 0.02; done", wire);
}

void hosts_add_wire(int wire, bool is_bare)
{
    hosts_run(1, "ip link add name wire%d type veth peer name wire%d netns /proc/self/fd/%d", wire, wire,
              namespaces[0]);
    for (int host = 0; host < 2; host++) {
        if (!is_bare)
            hosts_run(host, "ip address add 10.7.%d.%d/24 dev wire%d", wire, host + 1, wire);
        hosts_run(host, "ip link set wire%d up", wire);
    }
    await_wire(wire);
}

void hosts_cut(int wire, enum cut cut)
{
    if (cut == CUT_LINK)
        hosts_run(1, "ip link set wire%d down", wire);
    else
        hosts_run(1, "ip neighbour replace 10.7.%d.1 lladdr 02:00:00:00:00:01 dev wire%d nud permanent", wire, wire);
}

void hosts_mend(int wire, enum cut cut)
{
    if (cut == CUT_LINK)
        hosts_run(1, "ip link set wire%d up", wire);
    else
        hosts_run(1, "ip neighbour delete 10.7.%d.1 dev wire%d", wire, wire);
}
