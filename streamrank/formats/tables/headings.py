"""The headings that are recognised without --column, in the form of `normalize_name`."""

SIDES = (
    *(("left", "right"), ("a", "b"), ("home", "away"), ("home", "visitor"), ("1", "2")),
    *(("white", "black"), ("first", "second"), ("home", "visiting"), ("red", "blue")),
)
STEMS = (
    *("", "model", "team", "player", "item", "name", "option"),
    *("teamname", "playername", "generator", "p", "fighter", "wrestler"),
)
SCORE_WORDS = ("score", "goals", "goal", "points", "pts")
# By role or by purpose, in order of precedence.
_HEADINGS = {
    "winner": "winner winnername winnerid winningteam chosenmodel modelchosen winnermodel "
    "wteam wteamid",
    "loser": "loser losername loserid losingteam rejectedmodel modelrejected losermodel "
    "lteam lteamid",
    "result": "result outcome matchresult gameresult ftr res ft fulltime finalscore label "
    "choice chosen preference preferred vote verdict score",
    "tie": "tie draw tied istie isdraw",
    "ties": "ties draws tie draw",
    "status": "status matchstatus gamestatus played completed finished forfeit walkover "
    "postponed cancelled canceled isplayed iscompleted isfinished",
    "neutral": "neutral neutralsite neutralvenue",
    "group": "group race event session query impression slate game match contest heat case "
    "groupid raceid eventid sessionid queryid impressionid slateid gameid matchid contestid "
    "caseid choiceid qid chid",
    "item": "item itemid driver driverid player playerid horse runner athlete competitor product "
    "productid alternative alt candidate model docid name team",
    "team": "team teamid teamname side",
    "chosen": "chosen choice clicked click selected purchased won winner",
    "available": "available avail av availability isavailable",
    "rank": "rank place finish ranking position pos positionorder finishposition "
    "finishingposition finalposition placing placement",
    "score": "score points",
    "slot": "slot",
    "shown": "slot position pos rank",
    "weight": "weight count frequency freq",
    "count": "n votes times",  # a weight only if the user confirms it
    "ts": "ts timestamp tstamp datetime date matchdate gamedate tourneydate createdat",
    "event_time": "ts timestamp tstamp datetime date",  # these must agree with each other
    # Free text, which may mark a row as unplayed; the second entry applies to the pairs layout.
    "comment": "state comment comments note notes remarks method",
    "pair_result": "result outcome score",
    "fallback_group": "tournament tournamentid obs obsid trial ballot",
    "row_index": "id index unnamed0",
    # Two of these in the item cells of one row indicate the header of a second table.
    "summary": "player team name item model rank wins won losses points score rating total",
}
HEADINGS = {key: names.split() for key, names in _HEADINGS.items()}
