//! One client. However slow it is, it holds its connection and its memory for a bounded time.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::refusal::Refusal;
use super::route::Route;

/// How long a client has to send a body, and to take a reply and send the next request's head.
/// It is longer than aiohttp and httpx keep an idle connection, so they never meet a closing one.
pub const CLIENT_PATIENCE: Duration = Duration::from_secs(20);

/// The request line and the headers.
const MAX_HEAD: usize = 16 << 10;

pub async fn serve(stream: TcpStream, route: Arc<Route>, stopping: CancellationToken) {
    let _ = stream.set_nodelay(true);
    let (answering, turns) = watch::channel(false);
    let service = service_fn(|request| async {
        answering.send_replace(true);
        let response = stopping.run_until_cancelled(route.answer(request)).await;
        answering.send_replace(false);
        let stopped = || Refusal::try_again("the daemon is stopping").into_response();
        Ok::<_, Infallible>(response.unwrap_or_else(stopped))
    });
    // When the client hangs up, hyper drops the answer, and that abandons the call. With `writev` it
    // keeps a reply itself until that is sent, and not a copy for which no room is held.
    let connection = http1::Builder::new()
        .half_close(false)
        .writev(true)
        .max_buf_size(MAX_HEAD)
        .header_read_timeout(None)
        .serve_connection(TokioIo::new(stream), service);
    tokio::select! {
        _ = connection => {}
        () = too_slow(turns) => {}
    }
}

/// Ends once it has been the client's turn for too long.
async fn too_slow(mut answering: watch::Receiver<bool>) {
    while answering.wait_for(|it| !it).await.is_ok()
        && timeout(CLIENT_PATIENCE, answering.changed()).await.is_ok_and(|it| it.is_ok())
    {}
}
