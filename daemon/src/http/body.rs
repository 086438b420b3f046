//! Reading a request's body, within limits on its size, its time and the memory of all.

use std::time::Duration;

use dsec_protocol::ByteSize;
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use hyper::header::EXPECT;
use hyper::{Request, StatusCode};
use tokio::time::timeout;

use super::connection::CLIENT_PATIENCE;
use super::refusal::Refusal;
use super::room::{Place, Room};

/// Enough for the largest function call in base64.
const MAX_BODY: usize = 40 << 20;

/// The request's own time limits are still unread, and verl waits 10 s more than those.
const ROOM_PATIENCE: Duration = Duration::from_secs(5);

/// The room is taken before the first byte is read, so bodies that are half read cannot fill it and
/// wait for each other.
pub async fn read(body: &mut Incoming, room: &Room) -> Result<(Vec<u8>, Place), Refusal> {
    let length = body.size_hint().exact().map(|it| usize::try_from(it).unwrap_or(usize::MAX));
    if length.is_some_and(|it| it > MAX_BODY) {
        return Err(too_large());
    }
    let place = timeout(ROOM_PATIENCE, room.take(length.unwrap_or(MAX_BODY))).await.ok().flatten();
    let mut place = place.ok_or_else(|| Refusal::try_again("too many requests are waiting"))?;
    let bytes = timeout(CLIENT_PATIENCE, collect(body, length)).await.map_err(|_| {
        let seconds = CLIENT_PATIENCE.as_secs();
        let message = format!("the body did not arrive in {seconds} s; check its Content-Length");
        Refusal::new(StatusCode::REQUEST_TIMEOUT, message)
    })??;
    place.shrink_to(bytes.len());
    Ok((bytes, place))
}

async fn collect(body: &mut Incoming, length: Option<usize>) -> Result<Vec<u8>, Refusal> {
    let mut bytes = Vec::with_capacity(length.unwrap_or(0));
    while let Some(frame) = body.frame().await {
        let frame = frame.map_err(|error| {
            let message = format!("the body is cut off or badly chunked: {error}; send it again");
            Refusal::new(StatusCode::BAD_REQUEST, message)
        })?;
        let data = frame.into_data().unwrap_or_default();
        if bytes.len() + data.len() > MAX_BODY {
            return Err(too_large());
        }
        bytes.extend_from_slice(&data);
    }
    Ok(bytes)
}

fn too_large() -> Refusal {
    let most = ByteSize(MAX_BODY as u64);
    let message = format!("the body is larger than {most}; put large files in the call's image");
    Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, message)
}

/// Most clients read nothing until they have sent everything, so closing on an unread body would
/// show them a reset in place of the refusal.
pub async fn discard(request: Request<Incoming>) {
    /// With [`ROOM_PATIENCE`], still less than verl waits.
    const PATIENCE: Duration = Duration::from_secs(3);

    // This one waits to be told to send it.
    if request.headers().contains_key(EXPECT) {
        return;
    }
    let mut body = request.into_body();
    let _ = timeout(PATIENCE, async { while let Some(Ok(_)) = body.frame().await {} }).await;
}
