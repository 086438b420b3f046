# A task in the style of Terminal-Bench.
ARG PYTHON=3.13
FROM golang:1.24 AS Tools
WORKDIR /src
COPY go.* ./
RUN --network=none ["go", "build", "-o", "/out/check"]

FROM node:22 AS unused
RUN false

FROM python:${PYTHON}-slim
ARG PYTHON
LABEL org.example.task="repair the café's log" version=1
SHELL ["/bin/bash", "-o", "pipefail", "-c"]
COPY --from=ghcr.io/astral-sh/uv:0.7 /uv /uvx /bin/
COPY --from=tools --chmod=0755 --link /out/check /usr/local/bin/check
RUN mkdir /app && cat > /app/run.py << 'EOF'
# Not a comment of the Dockerfile's.
from os import environ

print("$HOME")
EOF
COPY <<EOF /etc/task.conf
python="${PYTHON%.*}"
EOF
USER agent:agent
WORKDIR /app
ADD --chown=agent data.tar.gz data
EXPOSE 8000 53/UDP
VOLUME ["/logs"]
STOPSIGNAL SIGINT
HEALTHCHECK --interval=5s CMD curl -f localhost:8000
ENTRYPOINT []
CMD ["python", "run.py"]
