use std::net::SocketAddr;

use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
    task::JoinHandle,
};

use super::*;

/// Runs `serve` on the first connection to a new loopback port.
async fn server<T: Send + 'static, F: Future<Output = T> + Send>(
    serve: impl FnOnce(BufReader<TcpStream>) -> F + Send + 'static,
) -> (SocketAddr, JoinHandle<T>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    (address, tokio::spawn(async move { serve(BufReader::new(listener.accept().await.unwrap().0)).await }))
}

/// Sends `response` to one request, and returns the request's head in lower case.
async fn respond(stream: &mut BufReader<TcpStream>, response: &str) -> String {
    let mut head = String::new();
    while stream.read_line(&mut head).await.unwrap() > "\r\n".len() {}
    stream.write_all(response.as_bytes()).await.unwrap();
    head.to_lowercase()
}

/// The error is the message for the status.
async fn get(url: &str, proxy: Option<&str>) -> Result<u16, String> {
    let proxy_rules = proxy.map_or_else(ProxyRules::direct, |url| ProxyRules::new(Some(&url.parse().unwrap())));
    let client = HttpClient { proxy_rules, ..HttpClient::new(&TlsFiles::default()).unwrap() };
    let response = client.send(Request::get(url).body(Bytes::new()).unwrap()).await;
    response.map(|response| response.status().as_u16()).map_err(|error| error.into_fault().message)
}

#[tokio::test]
async fn a_redirect_is_not_followed() {
    let redirect = "HTTP/1.1 307 Temporary Redirect\r\nlocation: /other\r\ncontent-length: 0\r\n\r\n";
    let (address, _task) = server(async move |mut stream| respond(&mut stream, redirect).await).await;
    assert_eq!(get(&format!("http://{address}/"), None).await, Ok(307));
}

#[tokio::test]
async fn an_oversized_response_is_cut_off() {
    let (address, _task) = server(async |mut stream| {
        respond(&mut stream, "HTTP/1.1 200 OK\r\n\r\n").await;
        let _ = tokio::io::copy(&mut tokio::io::repeat(0).take(MAX_RESPONSE_BYTES as u64 + 1), &mut stream).await;
    })
    .await;
    let message = get(&format!("http://{address}/"), None).await.unwrap_err();
    assert!(message.contains("length limit exceeded"), "{message}");
}

#[tokio::test]
async fn a_proxy_that_refuses_a_tunnel_is_named_without_its_password() {
    let refusal = "HTTP/1.1 403 Forbidden\r\n\r\n";
    let (proxy, head) = server(async move |mut stream| respond(&mut stream, refusal).await).await;
    let message = get("https://consul.test/", Some(&format!("http://user:hunter2@{proxy}"))).await.unwrap_err();
    assert!(message.contains(&format!("the proxy http://{proxy} made no connection")), "{message}");
    assert!(!message.contains("hunter2"), "{message}");
    let head = head.await.unwrap();
    assert!(head.starts_with("connect consul.test:443 ") && head.contains("proxy-authorization: basic "), "{head}");
}

#[tokio::test]
async fn a_tls_error_behind_a_proxy_is_not_blamed_on_the_proxy() {
    let (proxy, _task) = server(async |mut stream| {
        respond(&mut stream, "HTTP/1.1 200 OK\r\n\r\n").await;
        stream.read_u8().await.unwrap();
        stream.write_all(b"This is not TLS.").await.unwrap();
        let _ = stream.read_to_end(&mut Vec::new()).await;
    })
    .await;
    let message = get("https://consul.test/", Some(&format!("http://{proxy}"))).await.unwrap_err();
    assert!(message.contains("corrupt message") && !message.contains("proxy"), "{message}");
}

#[tokio::test]
async fn a_socks_proxy_gets_the_password_and_the_unresolved_name() {
    let (proxy, received) = server(async |mut stream| {
        let mut received = Vec::new();
        // The replies to the greeting, the login and the request to connect (RFC 1928, RFC 1929).
        for reply in [&[5, 2][..], &[1, 0], &[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]] {
            stream.read_buf(&mut received).await.unwrap();
            stream.write_all(reply).await.unwrap();
        }
        respond(&mut stream, "HTTP/1.1 204 No Content\r\n\r\n").await;
        String::from_utf8_lossy(&received).into_owned()
    })
    .await;
    assert_eq!(get("http://consul.test/", Some(&format!("socks5://user:50%2541%40@{proxy}"))).await, Ok(204));
    let received = received.await.unwrap();
    assert!(received.contains("50%41@") && received.contains("consul.test"), "{received:?}");
}

#[test]
fn an_address_needs_no_scheme() {
    for (text, meant) in [
        ("consul", Some("http://consul:8500")),
        (" consul:1234/\n", Some("http://consul:1234")),
        ("[::1]", Some("http://[::1]:8500")),
        ("HTTPS://Consul.example.com/api/", Some("https://consul.example.com/api")),
        ("ftp://consul", None),
        ("http://user:password@consul", None),
        ("two words", None),
    ] {
        assert_eq!(base_url(text, "http", Some(8500)).ok().as_deref(), meant, "{text}");
    }
}
