"""Runs a job as a plain gRPC client, which learns the API by reflection: first_job.py ACCESS_FILE."""

import json
import sys
from pathlib import Path

import grpc
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

TIMEOUT = 60
GREETING = {
    "command": {"argv": ["sh", "-c", 'echo "hello from task {index} on $SLOTYARD_NODE"']},
    "array": {"ranges": [{"first": 1, "last": 4}]},
}


def connect(access):
    credentials = grpc.composite_channel_credentials(
        grpc.ssl_channel_credentials(access["ca"].encode()),
        grpc.access_token_call_credentials(access["token"]),
    )
    options = [("grpc.ssl_target_name_override", "slotyard-jobmanager"), ("grpc.enable_http_proxy", 0)]
    return grpc.secure_channel(access["address"], credentials, options)


def run_job(channel):
    pool = DescriptorPool(ProtoReflectionDescriptorDatabase(channel))
    jobs = pool.FindServiceByName("slotyard.v1.Jobs")

    def call(name, **fields):
        method = jobs.methods_by_name[name]
        request, response = GetMessageClass(method.input_type), GetMessageClass(method.output_type)
        kind = channel.unary_stream if method.server_streaming else channel.unary_unary
        send = kind(f"/{jobs.full_name}/{name}", request.SerializeToString, response.FromString)
        return send(request(**fields), timeout=TIMEOUT)

    job = call("SubmitJob", spec={"name": "hello", "vertices": [GREETING]}).id
    status = call("WaitJob", id=job)
    for page in call("ReadLogs", id=job):
        for chunk in page.chunks:
            print(chunk.data.decode(), end="")
    if status.error:
        sys.exit(f"error: job {job}: {status.error}")
    print(f"job {job} finished")


def main():
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with connect(json.loads(Path(sys.argv[1]).read_text())) as channel:
        try:
            run_job(channel)
        except grpc.RpcError as error:
            sys.exit(f"error: {error.code().name}: {error.details()}")


if __name__ == "__main__":
    main()
