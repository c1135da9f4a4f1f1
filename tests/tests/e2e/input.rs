//! Input that is untidy, hostile or too large.

use std::{
    io::{BufRead, BufReader, ErrorKind, Read, Write},
    net::{TcpListener, TcpStream, UdpSocket},
    sync::{Arc, Mutex},
    thread,
    time::Duration,
};

use proxyshift_lab::{Capture, Host, Output, Sandbox, eventually};
use serde_json::json;

use crate::{
    agent_support::{code, start},
    scenes::{finding_in, inside},
};

/// 64 MiB of heap and stacks. Past it an allocation fails, and the program aborts.
const CAP: &str = "ulimit -d 65536";

fn capped(node: &Host, args: &str) -> Output {
    node.try_sh(&format!("{CAP}; exec proxyshift --state-dir $STATE_DIR {args}"))
}

/// Sends `unit` again and again, until the peer closes. Fails if it never does.
fn send_until_closed(mut stream: &TcpStream, unit: &[u8], pause: Duration) {
    let rounds = if pause.is_zero() { (1 << 30) / unit.len() } else { 200 };
    let is_closed = (0..rounds).any(|_| {
        thread::sleep(pause);
        stream.write_all(unit).is_err()
    });
    assert!(is_closed, "the peer is still listening");
}

const FLOOD: Duration = Duration::ZERO;
const DRIP: Duration = Duration::from_millis(200);

/// YAML that is small on disk, and the limit that stops it.
fn bombs() -> [(String, &'static str); 5] {
    let laughs = (1..12).map(|n| format!("a{n}: &a{n} [{}]\n", format!("*a{},", n - 1).repeat(9)));
    [
        (format!("a0: &a0 {{k: v}}\n{}", String::from_iter(laughs)), "budget breached: Nodes"),
        (format!("a: &a {}\nb: [{}]", "x".repeat(500_000), "*a,".repeat(90)), "budget breached: ScalarBytes"),
        (format!("[{}]", format!("{}1{},", "{a: ".repeat(60), "}".repeat(60)).repeat(3000)), "Nodes"),
        ("[".repeat(500_000), "recursion limit"),
        ("- ".repeat(500_000), "Depth"),
    ]
}

#[test]
#[ignore = "needs root"]
fn a_host_file_past_a_limit_is_named_and_is_no_pass() {
    let node = Sandbox::new();
    let pods = "etc/kubernetes/manifests";
    let finding = |id: &str| {
        let report = capped(&node, "--host-root root check -o json").json();
        let found = finding_in(&report, id);
        (found["status"].clone(), found.to_string())
    };
    let names = |id: &str, expected: &str, problem: &str| {
        let (status, text) = finding(id);
        assert!(status == expected && text.contains(problem), "no {problem:?} in {text}");
    };
    let refused = |id: &str, problem: &str| names(id, "unknown", problem);
    for (bomb, problem) in bombs() {
        node.write(&format!("root/{pods}/a"), format!("# Perhaps a Pod\n{bomb}"));
        names("static-pod-references", "warn", problem);
    }
    node.sh(&format!("truncate -s 10G root/{pods}/a"));
    names("static-pod-references", "warn", "larger than 1 MiB");
    node.sh(&format!("cd root/{pods}; seq 1001 | xargs touch"));
    refused("static-pod-references", "more than 1000 entries");

    // What is no plain file is never opened. The kubelet would take no pod from these either.
    node.sh(&format!(
        "rm -r root/{pods}/*; mkfifo root/{pods}/a; mknod root/zero c 1 5; ln -s /zero root/{pods}/b"
    ));
    assert_eq!(finding("static-pod-references").0, "pass");
    node.sh("mkdir -p root/var/lib/kubelet root/etc/cni/net.d; ln -s /zero root/var/lib/kubelet/config.yaml");
    refused("static-pod-references", "not a plain file");
    node.sh("ln -s a.conf root/etc/cni/net.d/a.conf");
    refused("foreign-references", "symbolic links");

    node.write("root/etc/nftables.conf", "include \"/etc/nftables.conf\"\nflush ruleset\n");
    assert_eq!(finding("neighbours").0, "warn");
    node.write("root/etc/nftables.conf", "include \"/etc/../etc/*.conf\"\n");
    node.sh("cd root/etc; seq -f %g.conf 300 | xargs touch");
    refused("neighbours", "more than 200 files");
}

#[test]
#[ignore = "needs root"]
fn a_backup_that_is_no_plain_file_or_too_large_is_refused() {
    let node = Sandbox::new();
    let backup = "$STATE_DIR/backups/00001-20260101T000000Z";
    node.sh("mkdir -m 700 $STATE_DIR $STATE_DIR/backups");
    for make in ["mkfifo", "ln -s zero", "truncate -s 2G"] {
        node.sh(&format!("cd $STATE_DIR/backups; umask 077; rm -f *; mknod zero c 1 5; {make} {backup}"));
        capped(&node, "restore").exits(1).says("not a plain file of at most 1 GiB");
    }
}

#[test]
#[ignore = "needs root"]
fn a_kubeconfig_is_read_as_kubectl_reads_it_or_refused_without_its_secrets() {
    let node = Sandbox::new();
    let plugin = std::env::current_exe().unwrap().ancestors().nth(2).unwrap().join("kubectl-proxyshift");
    let run = |script: &str| node.env("PLUGIN", &plugin).try_sh(&format!("ulimit -d 262144; {script}"));
    // Nothing listens there, so the audit reports on that context and fails.
    let config = json!({
        "current-context": "lab",
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "me"}}],
        "clusters": [{"name": "lab", "cluster": {"server": "http://127.0.0.1:1"}}],
        "users": [{"name": "me", "user": {"token": "SECRET"}}],
    });
    let yaml = serde_saphyr::to_string(&config).unwrap();
    let windows = format!("\u{feff}{}", yaml.replace('\n', "\r\n"));
    let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    node.write("clean", &yaml);
    let clean = run("$PLUGIN audit --kubeconfig clean").says("lab");
    assert!(!clean.to_string().contains("cannot load"), "{clean}");
    let same = |script: &str| {
        let output = run(script);
        assert!((output.code, &output.stdout) == (clean.code, &clean.stdout), "{output}");
    };
    for saved in [config.to_string().as_bytes(), windows.as_bytes(), &utf16] {
        node.write("config", saved);
        same("$PLUGIN audit --kubeconfig config");
    }
    same("KUBECONFIG=missing::/dev/null:clean $PLUGIN audit");
    same("cat clean | $PLUGIN audit --kubeconfig /dev/stdin");

    let [laughs, _, _, deep, _] = bombs().map(|(bomb, _)| bomb.into_bytes());
    for (saved, problem) in [
        (b"users:\n- name: me\n  user:\n    token: SECRET\n   x: [".to_vec(), "line 5"),
        (utf16[..utf16.len() - 1].to_vec(), "half a character"),
        (laughs, "budget breached"),
        (deep, "line 1"),
    ] {
        node.write("config", saved);
        let output = run("$PLUGIN status --kubeconfig config").exits(3).says(problem);
        assert!(!output.to_string().contains("SECRET"), "{output}");
    }
    run("$PLUGIN status --kubeconfig missing").exits(3).says("missing: No such file");
    for script in ["KUBECONFIG=/dev/zero $PLUGIN status", "yes | $PLUGIN status --kubeconfig /dev/stdin"] {
        run(script).exits(3).says("larger than 16 MiB");
    }
}

/// A page of kube-proxy's, how its reply starts, and what then follows without end.
type Fault = (&'static str, String, Option<(Vec<u8>, Duration)>);

fn answer(mut stream: &TcpStream, (page, start, rest): Fault) {
    let head: Vec<_> =
        BufReader::new(stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let Some(asked) = head.first().and_then(|line| line.split(['/', ' ']).nth(2)) else { return };
    let body = match asked {
        _ if asked == page => {
            let _ = stream.write_all(start.as_bytes());
            return rest.into_iter().for_each(|(unit, pause)| send_until_closed(stream, &unit, pause));
        }
        "proxyMode" => "iptables",
        "configz" => r#"{"kubeproxy.config.k8s.io": {}}"#,
        _ => "kubeproxy_sync_proxy_rules_last_timestamp_seconds 5\n",
    };
    let _ = write!(stream, "HTTP/1.0 200 OK\r\n\r\n{body}");
}

#[test]
#[ignore = "needs root"]
fn a_reply_of_kube_proxys_past_a_limit_proves_nothing() {
    const OK: &str = "HTTP/1.0 200 OK\r\n\r\n";
    let node = Sandbox::new();
    let listener = inside(&node, || TcpListener::bind("127.0.0.1:10249").unwrap());
    let fault = Arc::new(Mutex::new(Fault::default()));
    let current = fault.clone();
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let fault = current.lock().unwrap().clone();
            thread::spawn(move || answer(&stream, fault));
        }
    });
    let inspect = || capped(&node, "inspect -o json").json();
    assert_eq!(inspect()["kube_proxy"]["sync"]["gauge"], "shared");

    let flood = |unit: &str| Some((unit.repeat(1 << 14).into_bytes(), FLOOD));
    // On a busy machine the time limit can come before the size limit.
    for (problems, next) in [
        ("request limit", ("proxyMode", OK.to_owned(), flood("x"))),
        ("header is too big", ("proxyMode", "HTTP/1.0 200 OK\r\nLong: ".into(), flood("x"))),
        ("request limit", ("configz", OK.into(), flood(" "))),
        ("recursion limit", ("configz", OK.to_owned() + &"[".repeat(500_000), None)),
        ("request limit|timeout", ("metrics", OK.into(), flood("kube"))),
        ("timeout", ("metrics", OK.into(), Some((b"#\n".into(), DRIP)))),
    ] {
        let page = next.0;
        *fault.lock().unwrap() = next;
        let report = inspect();
        let text = report.to_string();
        let (_, reason) =
            text.split_once(&format!("cannot read http://127.0.0.1:10249/{page}: ")).expect(&text);
        assert!(problems.split('|').any(|problem| reason.contains(problem)), "{reason}");
        assert_eq!(report["kube_proxy"]["sync"]["gauge"] == "shared", page == "configz", "{text}");
    }
}

#[test]
#[ignore = "needs root"]
fn the_agents_port_cuts_off_endless_requests_and_stays_up() {
    let node = Sandbox::new();
    let _agent = node.spawn(&format!("{CAP}; exec proxyshift --state-dir $STATE_DIR agent --standalone"));
    eventually("the agent is ready", || code(&node, "readyz") == Some(200));
    inside(&node, || {
        for (start, unit) in [
            ("GET /", "x"),
            ("GET /metrics HTTP/1.1\r\n", "A: b\r\n"),
            ("POST /metrics HTTP/1.1\r\nContent-Length: 99999999999\r\n\r\n", "x"),
            ("", "GET /metrics HTTP/1.1\r\n\r\n"),
            ("", "\0"),
        ] {
            let mut stream = TcpStream::connect("127.0.0.1:19249").unwrap();
            stream.write_all(start.as_bytes()).unwrap();
            send_until_closed(&stream, unit.repeat(4096).as_bytes(), FLOOD);
        }
        let unfinished = format!("GET / HTTP/1.1\r\nA: {}", "x".repeat(15_000));
        let crowd = Vec::from_iter((0..200).map(|_| {
            let mut stream = TcpStream::connect("127.0.0.1:19249").unwrap();
            let _ = stream.write_all(unfinished.as_bytes());
            stream
        }));
        eventually("a probe gets in", || code(&node, "healthz") == Some(200));
        let is_open = |stream: &&TcpStream| {
            stream.set_nonblocking(true).unwrap();
            stream.peek(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
        };
        assert!(crowd.iter().filter(is_open).count() <= 64);
    });
}

#[test]
#[ignore = "needs root"]
fn the_echo_server_outlasts_floods_and_slow_clients() {
    const ECHO: &str = "127.0.0.1:7000";
    let node = Sandbox::new();
    let _echo = node.spawn(&format!("{CAP}; exec proxyshift echo --name a --port 7000"));
    inside(&node, || {
        let answers = || {
            let mut line = String::new();
            let exchange =
                |mut stream: TcpStream| stream.write_all(b"hello\n").and(stream.read_to_string(&mut line));
            TcpStream::connect(ECHO).and_then(exchange).is_ok() && line == "echo a 127.0.0.1\n"
        };
        eventually("it listens", answers);
        send_until_closed(&TcpStream::connect(ECHO).unwrap(), &[b'x'; 4096], FLOOD);

        // More than it serves at once. At this pace, none has reached the end of a line when it gives up.
        thread::scope(|scope| {
            for _ in 0..200 {
                scope.spawn(|| send_until_closed(&TcpStream::connect(ECHO).unwrap(), b"x", DRIP));
            }
        });
        eventually("it answers again", answers);
        eventually("the 129th client is turned away", || {
            let _crowd = Vec::from_iter((0..128).map(|_| TcpStream::connect(ECHO).unwrap()));
            !answers()
        });

        // It answers in order, so by the time of this answer it has passed over the short datagram.
        let [short, full] = [(); 2].map(|()| UdpSocket::bind("127.0.0.1:0").unwrap());
        short.send_to(b"hello", ECHO).unwrap();
        full.send_to(&[b' '; 256], ECHO).unwrap();
        full.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        assert!(full.recv(&mut [0; 512]).unwrap() < 256);
        short.set_nonblocking(true).unwrap();
        assert_eq!(short.recv(&mut [0; 512]).unwrap_err().kind(), ErrorKind::WouldBlock);
    });
}

#[test]
#[ignore = "needs root"]
fn hostile_names_stay_text_in_findings_fixes_and_metrics() {
    let node = Sandbox::new();
    node.load(Capture::Iptables);
    // Each would make the file `ran`, in or out of quotes.
    let hostile = node.env("NAME", "Z';>ran;'$(>ran)\x1b").env("NOTE", "Z\"}\n>ran\n$(>ran)\x1b[2J");
    hostile.sh(r#"iptables -t nat -N "$NAME"; iptables -N "$NAME"
           iptables -t nat -A "$NAME" -m comment --comment "$NOTE" -j KUBE-SERVICES
           iptables -t nat -I "$NAME" -d 10.96.0.11 -m comment --comment "$NOTE" -j DNAT --to 10.1.1.1
           iptables -t nat -I PREROUTING -j "$NAME"
           iptables -A "$NAME" -m comment --comment "$NOTE" -j DROP; iptables -A FORWARD -j "$NAME"
           mkdir -p root/etc/cni/net.d
           echo '{"externalSetMarkChain": "KUBE-MARK-MASQ"}' > "root/etc/cni/net.d/$NOTE.conf""#);
    let report = node.proxyshift("--host-root root check -o json").json();
    for id in ["foreign-references", "hook-order", "forward-policy"] {
        let finding = finding_in(&report, id);
        let mut lines = finding["evidence"].as_array().unwrap().iter().chain([&finding["summary"]]);
        assert!(!lines.any(|line| line.as_str().unwrap().contains(char::is_control)), "{finding:#}");
        assert!(finding.to_string().contains("$(>ran)"), "{finding:#}");
        // With no PATH only the shell's own part happens, which is all that a name could abuse.
        let fix = finding["fix"].as_str().unwrap();
        node.run(&["sh", "-c", &format!("PATH=/none\n{fix}")], "");
        assert!(!fix.contains('\x1b') && !node.path("ran").exists(), "{fix}");
    }

    let _agent = start(&node, "--standalone");
    let page = eventually("the checks are exported", || {
        Some(node.http_get("http://127.0.0.1:19249/metrics")?.1).filter(|page| page.contains("check_status{"))
    });
    assert!(
        page.contains(r#"check="foreign-references",status="block"} 1"#) && !page.contains(">ran"),
        "{page}"
    );
}
