"""Scenarios with sockets on several nodes of the fabrics `a` and `b`. The argument names one.

It runs outside any fabric, and has a Python on each node evaluate what is to happen there.
"""

# mypy: allow-untyped-defs, allow-untyped-calls, no-check-untyped-defs

import ast
import socket
import subprocess
import sys

ONE, TWO = "198.18.0.1", "198.18.0.2"

AGENT = r"""
import errno, os, select, sys
from socket import *

def bound(host, port, *options, kind=SOCK_STREAM):
    made = socket(AF_INET6 if ":" in host else AF_INET, kind)
    for option in options:
        made.setsockopt(SOL_SOCKET, option, 1)
    made.bind((host, port))
    return made

def listener(*arguments):
    made = bound(*arguments)
    made.listen()
    return made

def ends(connection):
    return connection.getsockname()[:2], connection.getpeername()[:2]

def is_waiting(server):
    return bool(select.select([server], [], [], 0)[0])

for line in sys.stdin:
    try:
        print(repr(eval(line)), flush=True)
    except OSError as error:
        print(repr(errno.errorcode.get(error.errno, error.errno)), flush=True)
"""


class Node:
    def __init__(self, name, fabric="a"):
        command = ["fauxband", "run", "--fabric", fabric, "--on", name, "--"]
        self.agent = subprocess.Popen(
            [*command, sys.executable, "-Sc", AGENT],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def __call__(self, expression):
        """Its value, or the name of its errno."""
        print(expression, file=self.agent.stdin, flush=True)
        return ast.literal_eval(self.agent.stdout.readline())

    def listen(self, host, port, options=""):
        return self(f"(server := listener({host!r}, {port}, {options})).getsockname()[1]")

    def connect(self, host, port):
        return self(f"ends(client := create_connection(({host!r}, {port})))")


def same(found, expected):
    assert found == expected, f"{found!r} should be {expected!r}"


def talk(client, host, port, server):
    """Returns the client's end and its peer, after the server has seen the same."""
    own, peer = client.connect(host, port)
    accepted = server("[(accepted := server.accept())[1][:2], *ends(accepted[0])]")
    plain = [(address.removeprefix("::ffff:"), number) for address, number in accepted]
    same(plain, [own, peer, own])
    same(client("client.send(b'ping')"), 4)
    same(server("accepted[0].recv(4)"), b"ping")
    same(peer[1], port)
    return own[0], peer[0]


def both_ends_show_the_nodes_addresses():
    one, two = Node("node1"), Node("node2")
    for host in ["0.0.0.0", "::", ONE, f"::ffff:{ONE}"]:
        port = one.listen(host, 0)
        same(one("server.getsockname()[0]"), host)
        same(talk(two, "node1", port, one), (TWO, ONE))
        same(talk(one, ONE, port, one), (ONE, ONE))
    port = one("(server := socket()).listen() or server.getsockname()[1]")
    same(talk(two, ONE, port, one), (TWO, ONE))
    own, _ = two(f"(client := bound('', 0)).connect(('node1', {port})) or ends(client)")
    same((own[0], one("server.accept()[1]")), (TWO, own))


def each_port_has_its_address():
    a, b = Node("a"), Node("b")
    same(a("if_nameindex()[-2:]"), [(1001, "ib0"), (1002, "ib1")])
    port = a.listen("0.0.0.0", 0)
    for address in [ONE, TWO]:
        same(talk(b, address, port, a), ("198.18.0.3", address))
    port = a.listen(TWO, 0)
    same(b.connect("a", port), "ECONNREFUSED")
    talk(b, TWO, port, a)


def nodes_and_fabrics_share_a_port():
    nodes = {(name, fabric): Node(name, fabric) for fabric in "ab" for name in ["node1", "node2"]}
    for host, options in [("0.0.0.0", ""), ("::", "SO_REUSEADDR"), ("", "SO_REUSEPORT")]:
        port = 0
        for node in nodes.values():
            port = node.listen(host, port, options)
        for (name, fabric), server in nodes.items():
            talk(nodes["node2", fabric], name, port, server)
            talk(server, "127.0.0.1", port, server)
            same(server(f"listener('', {port})"), "EADDRINUSE")


def all_may_bind_before_any_listens():
    nodes = [Node("node1"), Node("node2"), Node("node1", "b")]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    for node in nodes:
        same(node(f"(server := bound('', {port}, SO_REUSEADDR)).getsockname()[1]"), port)
    for node, name in zip(nodes, ["node1", "node2", "node1"]):
        same(node.connect(name, port), "ECONNREFUSED")
        same(node("server.listen()"), None)
        talk(node, name, port, node)


def only_the_listeners_node_answers():
    one, two, other = Node("node1"), Node("node2"), Node("node1", "b")
    port = one.listen("0.0.0.0", 0)
    same(one.connect("node2", port), "ECONNREFUSED")
    same(other.connect("node1", port), "ECONNREFUSED")
    one("server.close()")
    same(other.listen("0.0.0.0", port), port)
    same(two.connect("node1", port), "ECONNREFUSED")
    same(other("is_waiting(server)"), False)
    same(two.connect("198.18.0.3", port), "EHOSTUNREACH")
    same(two.listen(ONE, 0), "EADDRNOTAVAIL")


def a_connection_to_another_node_is_never_accepted():
    one = Node("node1")
    port = one.listen("0.0.0.0", 0)
    # As if from one node to another, of a fabric that had this port a moment ago.
    with socket.create_connection(("127.223.255.1", port), None, ("127.223.255.2", 0)) as stray:
        talk(one, "node1", port, one)
        try:
            same(stray.recv(1), "a reset")
        except ConnectionResetError:
            pass


def localhost_is_the_fabric_and_then_the_machine():
    one, two = Node("node1"), Node("node2")
    port = one.listen("::", 0)
    same(talk(two, "127.0.0.1", port, one), ("127.0.0.1", "127.0.0.1"))
    with socket.create_connection(("127.0.0.1", port)) as outside:
        same(one("server.accept()[1][1]"), outside.getsockname()[1])
    with socket.create_server(("127.0.0.1", 0)) as service:
        port = service.getsockname()[1]
        own, _ = two.connect("127.0.0.1", port)
        same(service.accept()[1], own)
        same(one.listen("::", port), port)
        talk(two, "127.0.0.1", port, one)
        one("server.close()")
        own, _ = two.connect("127.0.0.1", port)
        same(service.accept()[1], own)


def datagrams_go_both_ways():
    one, two = Node("node1"), Node("node2")
    port = one("(server := bound('', 0, kind=SOCK_DGRAM)).getsockname()[1]")
    same(two(f"(server := bound({TWO!r}, {port}, kind=SOCK_DGRAM)).getsockname()"), (TWO, port))
    same(one(f"server.sendto(b'there', ('node2', {port}))"), 5)
    same(two("server.recvfrom(9)"), (b"there", (ONE, port)))
    same(two(f"server.sendmsg([b'back'], [], 0, ({ONE!r}, {port}))"), 4)
    same(one("server.recvmsg(9)[::3]"), (b"back", (TWO, port)))

    own, peer = one(
        f"(client := socket(type=SOCK_DGRAM)).connect(('node2', {port})) or ends(client)"
    )
    same((own[0], peer), (ONE, (TWO, port)))
    one("client.send(b'ask')")
    same(two("server.recvfrom(9)"), (b"ask", own))
    two(f"server.sendto(b'answer', {own})")
    same(one("client.recv(9)"), b"answer")

    two("server.close()")
    same(one(f"server.sendto(b'lost', ('node2', {port}))"), 4)
    one(f"server.sendto(b'next', ('node1', {port}))")
    same(one("server.recv(9)"), b"next")


def names_resolve_both_ways():
    two = Node("node2")
    same(two("gethostname(), os.uname().nodename"), ("node2", "node2"))
    same(two("gethostbyname_ex('NODE1')"), ("node1", [], [ONE]))
    same(two(f"gethostbyaddr({TWO!r})"), ("node2", [], [TWO]))
    same(two(f"getnameinfo(({ONE!r}, 7), NI_NUMERICSERV)"), ("node1", "7"))
    same(two("getnameinfo(('198.18.9.9', 7), NI_NUMERICSERV)"), ("198.18.9.9", "7"))
    found = two("[it[3:] for it in getaddrinfo('node1', 7, type=SOCK_STREAM, flags=AI_CANONNAME)]")
    same(found, [("node1", (ONE, 7))])
    found = two("getaddrinfo('node1', 7, AF_INET6, flags=AI_V4MAPPED)[0][4][0]")
    same(found, f"::ffff:{ONE}")
    same(two("getaddrinfo('node1', 7, flags=AI_NUMERICHOST)"), socket.EAI_NONAME)
    same(two("gethostbyname('localhost')"), "127.0.0.1")


globals()[sys.argv[1]]()
