"""The image's health check: asks the daemon that the environment describes for /livez."""

import os
import ssl
import sys
import urllib.request


def main() -> None:
    host, _, port = os.environ["GPUMEMD_LISTEN"].rpartition(":")
    scheme = "https" if os.environ.get("GPUMEMD_TLS_CERT") else "http"

    # The certificate is for the node's public name, and nothing secret is sent.
    any_certificate = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    any_certificate.check_hostname, any_certificate.verify_mode = False, ssl.CERT_NONE
    no_proxy = urllib.request.ProxyHandler({})
    opener = urllib.request.build_opener(no_proxy, urllib.request.HTTPSHandler(context=any_certificate))
    try:
        opener.open(f"{scheme}://{host or '127.0.0.1'}:{port}/livez", timeout=10).close()
    except OSError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
