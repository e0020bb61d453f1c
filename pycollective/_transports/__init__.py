"""Sets up the transports. The code that moves their bytes is in csrc/transports.

TCP has no file here, since the control plane opens its sockets: see Engine.attach_tcp.
"""
