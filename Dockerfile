# docker build -t uniperceiver .
# See docs/serving.md for how to run it.
FROM python:3.12-slim

# The int8 kernels are compiled on first use, for the CPU that runs the image.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -r /var/lib/apt/lists

COPY pyproject.toml README.md LICENSE /source/
COPY configs /source/configs
COPY uniperceiver /source/uniperceiver
RUN pip install --no-cache-dir "/source[serve,pdf]" && rm -r /source

# Base models are downloaded and converted once, into this user's cache.
RUN useradd --create-home --uid 1000 server && install -d -o server /home/server/.cache
USER 1000
WORKDIR /home/server
VOLUME /home/server/.cache

EXPOSE 8000
HEALTHCHECK --start-period=5m CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
# This address needs a key, so the server does not start without UNIPERCEIVER_API_KEY.
ENTRYPOINT ["uniperceiver", "serve", "--host", "0.0.0.0", "--port", "8000"]
CMD ["/model"]
