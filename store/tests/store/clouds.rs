//! What is particular to Google's and Azure's buckets.

use std::{
    io::{BufRead, BufReader, Write},
    net::TcpListener,
};

use shardmill_store::{Error, ErrorKind, Remote, Store, block_on, put};
use shardmill_testkit::Azurite;

fn remote(url: &str, variables: &[(&str, &str)]) -> Result<Remote, Error> {
    Remote::new(url, variables.iter().map(|&(name, value)| (name.into(), value.into())))
}

/// Run by the conformance test, whose server takes seconds to start.
pub fn azure_takes_each_form_of_credentials(server: &Azurite) {
    let by_key = Remote::new("az://test/forms", server.variables()).unwrap();
    block_on(put(&by_key, "a", "text".into())).unwrap();
    let signed = |signature: &str, url| {
        let text = format!("BlobEndpoint={};SharedAccessSignature={signature}", server.endpoint());
        remote(url, &[("AZURE_STORAGE_CONNECTION_STRING", &text)]).unwrap()
    };
    for url in ["az://test/forms", "abfss://test@testaccount.dfs.core.windows.net/forms"] {
        assert_eq!(block_on(signed(Azurite::SIGNATURE, url).read("a", 0..9)).unwrap(), "text");
    }

    let wrong = signed(&Azurite::SIGNATURE.replace("bJSagE2", "hunter2"), "az://test/forms");
    for error in [block_on(wrong.size("a")).unwrap_err(), block_on(wrong.list("")).unwrap_err()] {
        let message = error.to_string();
        assert!(message.contains("AZURE_*") && !message.contains("hunter2"), "{message}");
    }
    let absent = Remote::new("az://absent/x", server.variables()).unwrap();
    assert!(block_on(absent.list("log")).unwrap_err().to_string().contains("create the container"));
}

#[test]
fn a_signature_is_in_no_message() {
    let variables = [
        ("AZURE_STORAGE_ACCOUNT", "account"),
        ("AZURE_STORAGE_ENDPOINT", "http://127.0.0.1:1"),
        ("AZURE_STORAGE_SAS_TOKEN", "sv=1&sig=hunter2"),
    ];
    let unreachable = block_on(remote("az://test", &variables).unwrap().list("")).unwrap_err();
    let in_url = remote("az://test/x?sv=1&sig=hunter2", &variables).err().unwrap();
    for (error, expected) in [(unreachable, "refused"), (in_url, "AZURE_STORAGE_SAS_TOKEN")] {
        let message = error.to_string();
        assert!(message.contains(expected) && !message.contains("hunter2"), "{message}");
    }
}

#[test]
fn missing_settings_are_named_before_any_request() {
    for (url, expected) in [
        ("az://container/x", "AZURE_STORAGE_ACCOUNT_NAME"),
        ("gs://bucket/x", "GOOGLE_APPLICATION_CREDENTIALS"),
        ("gs:///x", "gs://BUCKET/PREFIX"),
        ("ftp://host/x", "s3://, gs:// or az://"),
    ] {
        let error = remote(url, &[("NO_GCE_CHECK", "true")]).err().unwrap();
        assert!(error.to_string().contains(expected), "{error}");
    }
}

#[test]
fn an_exclusive_create_on_gcs_asks_for_generation_zero() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let host = listener.local_addr().unwrap().to_string();
    let server = std::thread::spawn(move || {
        let (mut socket, _) = listener.accept().unwrap();
        let lines = BufReader::new(&socket).lines().map(Result::unwrap);
        let request: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        socket.write_all(b"HTTP/1.1 412 Precondition Failed\r\nContent-Length: 0\r\n\r\n").unwrap();
        request
    });
    let store = remote("gs://bucket/run", &[("STORAGE_EMULATOR_HOST", &host)]).unwrap();
    assert_eq!(block_on(store.create("log", "".into())).unwrap_err().kind(), ErrorKind::Exists);
    let request = server.join().unwrap();
    assert_eq!(request[0], "PUT /bucket/run%2Flog HTTP/1.1");
    assert!(request.contains(&"x-goog-if-generation-match: 0".into()), "{request:?}");
}
