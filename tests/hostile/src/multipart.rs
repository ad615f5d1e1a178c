//! The body of an upload to the server.

use cinderbox_server::multipart_files;

use crate::input::Input;

/// A whole body yields its files, and any body gives one result however it is cut.
pub fn multipart(bytes: &[u8]) {
    let mut input = Input(bytes);
    let boundary = input.pick(&["b", "--", "a long one"]);
    let content_type = format!("multipart/form-data; {}=\"{boundary}\"", input.pick(&["boundary", "Boundary"]));
    let (mut body, mut files) = (input.pick(&["", "a preamble\r\n"]).as_bytes().to_vec(), Vec::new());
    for _ in 0..input.below(4) {
        let (field, name) = (input.pick(&["file", "file", "other"]), input.pick(&["a", "/a;b/ö", "name=x"]));
        // These come close to a delimiter, and never make one.
        let contents = input.list(30, |input| input.pick(&["x", "\r", "\n.", "\r\n-.", "\r\n--.", "--b", "\r\n\r\n."]));
        let headers = format!("Content-Disposition: form-data; name=\"{field}\"; filename=\"{name}\"");
        body.extend(format!("--{boundary}\r\n{headers}\r\n\r\n.{}\r\n", contents.concat()).bytes());
        files
            .extend((field == "file").then(|| (Some(name.to_owned()), format!(".{}", contents.concat()).into_bytes())));
    }
    body.extend(format!("--{boundary}--{}", input.pick(&["", "\r\n", "\r\nan epilogue"])).bytes());
    let damaged = input.damage(&mut body);

    let whole = multipart_files(&content_type, &[&body]);
    assert!(damaged || whole.as_ref() == Some(&files), "{whole:?} for {}", body.escape_ascii());
    let chunks: Vec<_> = body.chunks(1 + input.below(40)).collect();
    assert_eq!(multipart_files(&content_type, &chunks), whole, "{}", body.escape_ascii());
    multipart_files(&String::from_utf8_lossy(input.bytes(60)), &[bytes]);
    multipart_files(&content_type, &[b"--b\r\nContent-Disposition:", input.0]);
}
