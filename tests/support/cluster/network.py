"""The addresses of the test cluster. All are from ranges that are set aside for documentation."""

import os
from ipaddress import ip_network

IPV6 = bool(os.environ.get("RLJOB_E2E_IPV6"))
NODE_RANGE, POD_RANGE, SERVICE_RANGE = map(
    ip_network,
    ("2001:db8:1::/64", "2001:db8:2::/62", "2001:db8:3::/112")
    if IPV6
    else ("192.0.2.0/24", "198.51.100.0/24", "203.0.113.0/24"),
)
POD_RANGES = list(POD_RANGE.subnets(2))  # by the node's number; the first node also has the control plane
BRIDGE = "node0"


def address_of(number: int) -> str:
    return str(NODE_RANGE[number + 1])


def with_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def link_commands(number: int) -> str:
    """For `ip -batch`, in a node that has its link to the others."""
    others = (f"route add {pods} via {address_of(n)}" for n, pods in enumerate(POD_RANGES) if n != number)
    own = f"address add {address_of(number)}/{NODE_RANGE.prefixlen} dev {BRIDGE}"
    return "\n".join(
        ["link set lo up", f"link set {BRIDGE} up", own, f"route add {SERVICE_RANGE} dev {BRIDGE}", *others]
    )
