"""A private certificate authority, and a loopback certificate that it has signed."""

import trustme


class PrivateCA:
    def __init__(self, directory):
        authority = trustme.CA()
        issued = authority.issue_cert("127.0.0.1")
        self.ca_file, self.cert_file, self.key_file = (
            str(directory / name) for name in ("ca.pem", "cert.pem", "key.pem")
        )
        authority.cert_pem.write_to_path(self.ca_file)
        issued.cert_chain_pems[0].write_to_path(self.cert_file)
        issued.private_key_pem.write_to_path(self.key_file)
