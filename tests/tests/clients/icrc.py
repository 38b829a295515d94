"""Has scapy compute the ICRC of each IPv4 packet in a capture. Prints the number of right and wrong ones."""

import sys

from scapy.contrib.roce import BTH
from scapy.layers.inet import IP
from scapy.utils import rdpcap

packets = [frame[IP] for frame in rdpcap(sys.argv[1]) if BTH in frame]
right = sum(packet[BTH].compute_icrc(None) == packet.original[-4:] for packet in packets)
print(right, len(packets) - right)
