"""Prints how many RoCEv2 packets of a pcap file have the ICRC that scapy gives them, and how many
have another."""

import sys

from scapy.contrib.roce import BTH  # type: ignore[import-not-found]
from scapy.layers.inet import IP  # type: ignore[import-not-found]
from scapy.utils import rdpcap  # type: ignore[import-not-found]


def main() -> None:
    packets = [packet for packet in rdpcap(sys.argv[1]) if IP in packet]
    right = sum(packet[BTH].compute_icrc(b"") == packet.original[-4:] for packet in packets)
    print(right, len(packets) - right)


if __name__ == "__main__":
    main()
