from kvconn.config.urls import join_host_port


def test_only_an_ipv6_host_gets_brackets():
    assert join_host_port("127.0.0.1", 80) == "127.0.0.1:80"
    assert join_host_port("localhost", 80) == "localhost:80"
    assert join_host_port("::1", 80) == "[::1]:80"
