// Saying that a winner may not be the best.

import { sentence, words } from "../format.js";
import { notice, tag } from "./frame.js";

export const CAVEATS = ["outdated", "unfinished", "dynamic_only"];

export const caveatTag = ({ caveat, note }) => caveat && tag(words(caveat), "warn", sentence(note));

export const caveatNotice = (note) => notice("warn", "Not final.", sentence(note));
