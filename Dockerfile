# Sluice for GPU clusters. docs/install.md says how to run it.
ARG CUDA=13.0.2

FROM nvidia/cuda:${CUDA}-devel-ubuntu24.04 AS build
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates curl python3-pip
# The versions that the back end was written against, inside the toolkit, where the build looks for them.
RUN pip install --no-deps --target /wheels nvidia-cudnn-cu13==9.19.0.56 nvidia-nccl-cu13==2.28.9 \
    && mkdir /nvidia \
    && cp /wheels/nvidia/*/lib/*.so.* /nvidia \
    && cp /nvidia/* /usr/local/cuda/lib64/ \
    && cp -r /wheels/nvidia/*/include/* /usr/local/cuda/include/
WORKDIR /checkout
COPY . .
RUN ./sluice install /opt/sluice && test -e /opt/sluice/lib/libsluice_cuda.so

FROM nvidia/cuda:${CUDA}-runtime-ubuntu24.04
# NCCL and UCX reach InfiniBand and RoCE through these.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ibverbs-providers libibverbs1 \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /nvidia/ /usr/local/cuda/lib64/
COPY --from=build /opt/sluice /opt/sluice
ENV PATH=/opt/sluice/bin:${PATH}
WORKDIR /work
ENTRYPOINT ["sluice"]
CMD ["--help"]
