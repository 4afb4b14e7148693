//! What is particular to buckets: configuration and credentials.

use shardmill_store::{ErrorKind, Remote, Store, block_on};
use shardmill_testkit::Minio;

#[test]
fn a_missing_bucket_or_a_wrong_key_is_never_an_empty_store() {
    let server = Minio::start();
    let missing = Remote::s3("s3://absent/x", server.variables()).unwrap();
    for error in [block_on(missing.list("log")).err(), block_on(missing.read("a", 0..1)).err()] {
        let error = error.unwrap();
        assert_eq!(error.kind(), ErrorKind::Refused);
        assert!(error.to_string().contains("create the bucket"), "{error}");
    }

    let mut variables = server.variables();
    variables.push(("AWS_ACCESS_KEY_ID".into(), "hunter2".into()));
    let error = block_on(Remote::s3("s3://test/x", variables).unwrap().list("log")).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Refused);
    let message = error.to_string();
    assert!(message.contains("credentials") && !message.contains("hunter2"), "{message}");
}

#[test]
fn credentials_in_a_url_are_refused_and_not_repeated() {
    for url in ["s3://key:hunter2@bucket/x", "s3://key:hun/hunter2@bucket/x"] {
        let message = Remote::s3(url, []).err().unwrap().to_string();
        assert!(message.contains("AWS_ACCESS_KEY_ID") && !message.contains("hunter2"));
    }
}

#[test]
fn with_the_metadata_service_disabled_missing_keys_are_an_error_before_any_request() {
    let variables = [("AWS_EC2_METADATA_DISABLED".into(), "true".into())];
    let error = Remote::s3("s3://bucket/x", variables).err().unwrap();
    assert!(error.to_string().contains("no credentials"));
}
