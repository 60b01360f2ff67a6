//! Who may call, and how much they may send.

use super::client::CHAT;
use super::*;

#[test]
fn other_hosts_and_origins_are_refused_unless_allowed() {
    let tiny = Tiny::new("granite");
    let served = tiny.serve(Settings::default());
    for host in ["Host: localhost:1", "Host: [::1]:8000", "Host: 127.0.0.1"] {
        let answer = served.client.get("/v1/models", &[host]);
        assert!(answer.status == 200 && !answer.head.contains("access-control"));
    }
    for host in ["Host: app.test", "Host: localhost.app.test", "Host: 127.0.0.1.app.test", "Host: "] {
        served.client.get("/health", &[host]).assert_refused(403, "--allow-host");
    }
    served
        .client
        .send(CHAT, &["Origin: http://app.test"], b"")
        .finish()
        .assert_refused(403, "--allow-origin");

    let (allowed_hosts, allowed_origins) = (vec!["app.test".into()], vec!["http://app.test/".into()]);
    let served = tiny.serve(Settings {
        allowed_hosts,
        allowed_origins,
        api_key: Some("k".into()),
        ..Settings::default()
    });
    let headers =
        ["Host: APP.test:80", "Origin: http://app.test", "Access-Control-Request-Headers: authorization"];
    let head = served.client.send("OPTIONS /v1/chat/completions", &headers, b"").finish().head;
    assert!(
        head.contains("200 ok")
            && head.contains("allow-origin: http://app.test")
            && head.contains("headers: authorization")
    );
    served.client.get("/health", &["Origin: null"]).assert_refused(403, "origin");
}

#[test]
fn a_key_guards_all_but_health_and_is_needed_beyond_loopback() {
    let tiny = Tiny::new("granite");
    let served = tiny.serve(Settings { api_key: Some("sesame".into()), ..Settings::default() });
    assert_eq!(served.client.get("/health", &[]).json()["status"], "ok");
    for headers in [&[][..], &["Authorization: Bearer sesam"], &["Authorization: Basic  sesame"]] {
        served.client.get("/metrics", headers).assert_refused(401, "API key");
    }
    assert_eq!(
        served.client.get("/v1/models/wastenot", &["Authorization: bearer sesame"]).json()["id"],
        "wastenot"
    );

    for (host, api_key) in [("0.0.0.0", None), ("127.0.0.1", Some(" ".into()))] {
        let settings = Settings { host: host.into(), port: 0, api_key, ..Settings::default() };
        let error = Server::open(tiny.folder.path(), &options(), settings).err().unwrap();
        assert!(error.to_string().contains("API key"), "{error}");
    }
}

#[test]
fn bodies_past_the_limits_are_refused() {
    let tiny = Tiny::new("granite");
    let served = tiny.serve(Settings::default());
    let send = |body: String| served.client.send(CHAT, &[], body.as_bytes()).finish();
    send(ask(&"a".repeat(4 << 20)).to_string()).assert_refused(413, "1064960 bytes");
    send("[".repeat(100_000)).assert_refused(400, "nested");
    send(format!("{{\"a\": [{}0]}}", "0,".repeat(100_000))).assert_refused(413, "JSON values");
    send("{\"messages\": ".into()).assert_refused(400, "not JSON");
    served.client.send(CHAT, &[], b"{\"a\": \"\xff\"}").finish().assert_refused(400, "UTF-8");
    served.client.get("/v1/completions", &[]).assert_refused(405, "POST");
    served.client.get("/v1/embeddings", &[]).assert_refused(404, "/v1/embeddings");

    let request = ask(&"[{\\\",".repeat(70));
    tiny.assert_is_cold_answer(&request, &send(format!("\u{feff}{request:#}").replace('\n', "\r\n")));
}

#[test]
fn the_log_has_no_word_of_a_request() {
    static LOG: Mutex<String> = Mutex::new(String::new());
    let served = Tiny::new("granite")
        .serve(Settings { log: |line| *LOG.lock().unwrap() += line, ..Settings::default() });
    served.script("secret");
    assert!(served.client.chat(&ask("secret")).reply().content.starts_with("secret"));
    served.client.chat(&chat(&[("secret", "secret")])).assert_refused(400, "messages[0].role");
    let log = LOG.lock().unwrap();
    assert!(log.contains("reply of") && !log.contains("secret"), "{log}");
}
