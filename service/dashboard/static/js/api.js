// Calling the service. Paths are relative, so that the dashboard also works under a proxy's prefix.

import { withQuery } from "./address.js";
import { token } from "./token.js";

export class CallError extends Error {
  /** The status is 0 if no answer came. */
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

export const serviceUrl = () => new URL(".", location.href).href.replace(/\/$/, "");

/** The calls of one visit to a page. They are all aborted when the visit ends. Without a signal they outlast it. */
export class ServiceCalls {
  constructor(signal) {
    this.signal = signal;
  }

  async get(path, params) {
    return (await this.#send(withQuery(path, params))).json();
  }

  /** Throws if the service does not know the token. */
  async check(candidate) {
    await this.#send("access", {}, candidate);
  }

  async post(path, body) {
    return (await this.#send(path, json(body))).json();
  }

  /** An upload goes on when its page is left. */
  async upload(path, params, file) {
    const request = { method: "POST", body: file, headers: { "Content-Type": "application/octet-stream" }, signal: null };
    return (await this.#send(withQuery(path, params), request)).json();
  }

  async blob(path) {
    return (await this.#send(path)).blob();
  }

  /** Posts, and yields the server-sent events as [name, data]. EventSource could neither post nor send a token. */
  async *events(path, body) {
    const response = await this.#send(path, json(body));
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let unread = "";
    const read = () => reader.read().catch(unanswered);
    for (let chunk = await read(); !chunk.done; chunk = await read()) {
      const blocks = (unread + chunk.value).split("\n\n");
      unread = blocks.pop();
      for (const block of blocks) {
        const [, name, data] = block.match(/^event: (\w+)\ndata: (.*)$/s);
        yield [name, JSON.parse(data)];
      }
    }
  }

  async #send(path, request = {}, secret = token.get()) {
    const headers = { ...request.headers, ...(secret && { Authorization: `Bearer ${secret}` }) };
    const response = await fetch(`v1/${path}`, { signal: this.signal, ...request, headers }).catch(unanswered);
    if (response.ok) return response;
    const details = await response.json().catch(() => ({ detail: `the answer was ${response.status}` }));
    throw new CallError(response.status, details.detail);
  }
}

function unanswered(error) {
  throw error.name === "AbortError" ? error : new CallError(0, "the service did not answer");
}

function json(body) {
  return { method: "POST", body: JSON.stringify(body), headers: { "Content-Type": "application/json" } };
}
