# syntax=docker/dockerfile:1
# An environment in the style of SWE-bench.
FROM --platform=linux/x86_64 ubuntu:22.04

ARG DEBIAN_FRONTEND=noninteractive
ENV TZ=Etc/UTC

RUN apt update && apt install -y \
git \
    # Needed by some wheels.
build-essential \

&& rm -rf /var/lib/apt/lists/*

ENV PATH=/opt/miniconda3/bin:$PATH
COPY ./setup_env.sh /root/
RUN sed -i -e 's/\r$//' /root/setup_env.sh
RUN /bin/bash -c "source ~/.bashrc && /root/setup_env.sh"
WORKDIR /testbed/
