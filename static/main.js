// Each part of the page gets the same three things, and knows nothing of the others.

import { api } from "./api.js";
import * as chat from "./chat.js";
import * as experts from "./experts.js";
import { key } from "./key.js";
import * as requests from "./requests.js";
import * as snapshots from "./snapshots.js";
import { follow } from "./status.js";
import { subscribe } from "./store.js";

follow();
for (const part of [chat, requests, snapshots, experts]) part.mount?.({ subscribe, api, key });
