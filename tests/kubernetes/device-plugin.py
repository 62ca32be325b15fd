"""A device plugin that offers /dev/kvm to the kubelet. Its arguments are the resource's name, and how many there are.

The few protobuf messages are written out here, so that nothing has to be generated.
"""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc

FOLDER = "/var/lib/kubelet/device-plugins"
SOCKET = "kvm.sock"
resource, count = sys.argv[1], int(sys.argv[2])


def field(number, value):
    """Encodes a string or a message of fewer than 128 bytes."""
    value = value.encode() if isinstance(value, str) else value
    return bytes([number << 3 | 2, len(value)]) + value


def list_and_watch(request, context):
    yield b"".join(field(1, field(1, f"kvm{number}") + field(2, "Healthy")) for number in range(count))
    threading.Event().wait()


def allocate(request, context):
    """Answers for one container, which is how the kubelet asks."""
    return field(1, field(3, field(1, "/dev/kvm") + field(2, "/dev/kvm") + field(3, "rw")))


methods = {
    "GetDevicePluginOptions": grpc.unary_unary_rpc_method_handler(lambda request, context: b""),
    "ListAndWatch": grpc.unary_stream_rpc_method_handler(list_and_watch),
    "Allocate": grpc.unary_unary_rpc_method_handler(allocate),
}
server = grpc.server(ThreadPoolExecutor(), [grpc.method_handlers_generic_handler("v1beta1.DevicePlugin", methods)])
server.add_insecure_port(f"unix://{FOLDER}/{SOCKET}")
server.start()
register = grpc.insecure_channel(f"unix://{FOLDER}/kubelet.sock").unary_unary("/v1beta1.Registration/Register")
register(field(1, "v1beta1") + field(2, SOCKET) + field(3, resource), wait_for_ready=True)
server.wait_for_termination()
